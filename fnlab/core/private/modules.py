"""The private parts of torch that running any module needs: samplers, hooks and versions."""

import functools
import importlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core import private
from fnlab.core.private import aten

# `torch.distributions` checks its arguments with this.
ALL_TRUE = getattr(torch, "_is_all_true", None)
# An RNN on CUDA moves its weights into one buffer with this.
FLATTEN_RNN_WEIGHTS = getattr(torch, "_cudnn_rnn_flatten_weight", None)
# A recurrent layer refills these attributes whenever it finds that it has other weights.
RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")
# The attributes that every module has, such as its tables of hooks.
BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@functools.cache
def is_seeded(name: str) -> bool:
    """Whether the ATen operator of this name may draw from torch's global generator."""
    packet = getattr(aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, x).tags for x in overloads)


def version(x: Tensor | None) -> int:
    """A counter that every in-place write to `x`, or to a view of it, increments."""
    return 0 if x is None or x.is_inference() else getattr(x, "_version", 0)


def base(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of, if it is a view."""
    return getattr(x, "_base", None)


def gradient_hooks(x: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """The hooks that were registered with `x.register_hook`."""
    return list((getattr(x, "_backward_hooks", None) or {}).values())


def hook_watcher(owners: Iterable[nn.Module]) -> Callable[[], str]:
    """Make a quick function that lists the ids of the hooks on these modules and their parameters.

    Its result is interned, so it is the same object for as long as the hooks are the same.
    """
    tables: list[Any] = []
    parameters: list[Any] = []
    for owner in owners:
        tables += (vars(owner).get(name, ()) for name in _HOOK_TABLES)
        parameters += (p for p in owner.parameters(recurse=False) if isinstance(p, nn.Parameter))
    get_table = operator.attrgetter("_backward_hooks")

    def hook_ids() -> str:
        in_use = filter(None, itertools.chain(tables, map(get_table, parameters)))
        return sys.intern(repr([list(table) for table in in_use]))

    return hook_ids


def has_accumulation_hooks(x: Tensor) -> bool:
    """Whether `x.register_post_accumulate_grad_hook` has been called."""
    return bool(getattr(x, "_post_accumulate_grad_hooks", None))


def persistent_buffers(module: nn.Module) -> set[int]:
    """The ids of the buffers that belong to the state dict."""
    return {
        id(buffer)
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in getattr(part, "_non_persistent_buffers_set", ())
    }


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold a module's own parameters, buffers and submodules."""
    tables = (getattr(module, name, None) for name in ("_parameters", "_buffers", "_modules"))
    return [table for table in tables if isinstance(table, dict)]


def is_traced(x: Tensor) -> bool:
    """Whether `x` is a fake tensor, which stands for a value while a function is traced."""
    return hasattr(torch.func.debug_unwrap(x), "fake_mode")


def reads_only_shapes(op: Any) -> bool:
    """Whether an ATen operator, such as `ones_like` or `new_zeros`, ignores its input's values."""
    name = getattr(op, "__name__", "").partition(".")[0]
    return name.startswith("new_") or name.endswith("_like")


def allow_saved_tensor_hooks() -> bool:
    """Allow these hooks until the current `torch.func` transform ends. Return whether it worked."""
    enable = getattr(torch._C._autograd, "_saved_tensors_hooks_enable", None)
    if enable:
        enable()
    return enable is not None


def _wrap(module_name: str, name: str, wrapper: Callable[..., Any]) -> bool:
    """Replace one of torch's functions with `wrapper(original, ...)`, if that function exists."""
    try:
        module = importlib.import_module(module_name)
        original = getattr(module, name)
    except ImportError, AttributeError:
        return False

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(module, name, wrapped)
    return True


def redirect_checkpoint(when: Callable[[], bool], ours: Callable[..., Any]) -> bool:
    """Send `torch.utils.checkpoint` to `ours(checkpoint, fn, args, kwargs)` while `when()` holds.

    Function modes do not see it, and libraries keep references to the public function, so this
    replaces the function that it calls. `checkpoint` is torch's non-reentrant form.
    """

    def wrapper(original: Any, fn: Any, args: Any, kwargs: Any, **options: Any) -> Any:
        if not when():
            return original(fn, args, kwargs, **options)
        options |= {"use_reentrant": False, "preserve_rng_state": False}
        if private.is_tracing() or private.transforms():
            options.pop("context_fn", None)  # A selective policy would wait for torch.compile.
        return ours(functools.partial(original, **options), fn, args, kwargs)

    return _wrap("torch.utils.checkpoint", "_checkpoint_impl", wrapper)


def redirect_cond(when: Callable[[], bool], ours: Callable[..., Any]) -> bool:
    """Send `torch.cond` to `ours` while `when()` holds, before it starts `torch.compile`."""

    def wrapper(original: Any, fn: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if fn.__module__ == "torch._higher_order_ops.cond" and when():
            return ours(*args)
        return original(fn, args, *rest, **options)

    return _wrap("torch._higher_order_ops.utils", "_hop_compile_and_call", wrapper)


def redirect_seeding(
    manual_seed: Callable[..., Any], get_state: Callable[..., Any], set_state: Callable[..., Any]
) -> None:
    """Send torch's functions for its global generator to these, which get the original first."""
    _wrap("torch.random", "_manual_seed_impl", manual_seed)
    for module_name in ("torch", "torch.random"):
        _wrap(module_name, "get_rng_state", get_state)
        _wrap(module_name, "set_rng_state", set_state)


# The rejection samplers. They loop until they accept a draw, which a fixed graph cannot do.
_SAMPLERS = {
    "poisson": "poisson",
    "binomial": "binomial",
    "gamma": "_standard_gamma",
    "dirichlet": "_sample_dirichlet",
}
SAMPLER_NAMES = {operator: name for name, operator in _SAMPLERS.items()}


def _sample(name: str, seed: Tensor, inputs: list[Tensor]) -> Tensor:
    generator = torch.Generator(inputs[0].device).manual_seed(int(seed))
    dense = [x.contiguous() for x in inputs]
    return getattr(torch, _SAMPLERS[name])(*dense, generator=generator)


def _sample_each(info: Any, axes: Any, name: str, seed: Tensor, inputs: list[Tensor]) -> Any:
    """The `vmap` rule of `SAMPLE`, which loops over the batch."""

    def member(x: Tensor, axis: int | None, i: int) -> Tensor:
        return x if axis is None else x.select(axis, i)

    draws = [
        SAMPLE(
            name,
            member(seed, axes[1], i),
            [member(x, axis, i) for x, axis in zip(inputs, axes[2], strict=True)],
        )
        for i in range(info.batch_size)
    ]
    return torch.stack(draws), 0


# Runs torch's own sampler on a generator with this seed. All inputs have the same shape.
SAMPLE = private.define(
    "sample(str name, Tensor seed, Tensor[] inputs) -> Tensor",
    _sample,
    lambda name, seed, inputs: inputs[0].new_empty(inputs[0].shape),
)
torch.library.register_vmap(SAMPLE, _sample_each)


def gamma_slope(concentration: Tensor, sample: Tensor) -> Tensor:
    """The derivative of a draw from the standard gamma distribution by its concentration."""
    return torch._standard_gamma_grad(concentration, sample)
