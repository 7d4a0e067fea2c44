"""Compare a user's model under fnlab with the same model in a plain autograd loop."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.compile.jit import jit
from fnlab.core import keyed, random, tree
from fnlab.core.devices import device_of
from fnlab.core.errors import ImpureError
from fnlab.core.functional import functional
from fnlab.core.private import modules
from fnlab.core.ranges import require_at_least
from fnlab.core.tree import Tree
from fnlab.core.user_code import user_line
from fnlab.optim.optimizers import sgd
from fnlab.step.make_step import make_step

WAYS = ("eager", "compiled", "vmapped")
STEP_SIZE = 0.05  # Each step moves the parameters by this fraction of their norm.

Loss = Callable[[nn.Module, Tree], Tensor]
Values = dict[str, Tensor]  # A module's parameters and buffers, by name.


class MismatchError(ValueError):
    """Raised by `check` when a step under fnlab differs from the plain loop's step."""


@dataclass(frozen=True)
class Outcome:
    """How one way of running the step compares with the plain loop.

    Attributes:
        error: The largest error of a leaf, relative to how far the plain loop trained that leaf.
            `None` if the step cannot be run in this way.
        reason: Why it cannot. `fit` then runs it eagerly, and `sweep` in a loop.
    """

    error: float | None
    reason: str | None = None

    def __str__(self) -> str:
        return f"not possible, {self.reason}" if self.error is None else f"{self.error:.0e}"


def check(
    module: nn.Module,
    loss: Loss,
    batch: Tree,
    *,
    steps: int = 3,
    ways: Sequence[str] = WAYS,
    tolerance: float = 0.01,
) -> dict[str, Outcome]:
    """Train copies of a module with SGD, in a plain autograd loop and under fnlab, and compare.

    Each of fnlab's steps starts from the plain loop's weights, so rounding errors do not add up. If
    the model has dropout or noise, the plain loop is given the same draws.

    Args:
        module: The model. It is not changed.
        loss: `(module, batch) -> loss`, as you would write it in a plain loop.
        batch: One batch, which every step uses.
        steps: The number of steps to compare.
        ways: How fnlab runs the step: any of `"eager"`, `"compiled"` and `"vmapped"`. The last is
            compiled too, as in a sweep.
        tolerance: The largest error allowed in a parameter or buffer, relative to its change.

    Returns:
        An `Outcome` for each way.

    Raises:
        MismatchError: Names the way, the step and the first parameter or buffer that differs.
        ValueError: If the plain loop has no finite, nonzero gradient, or fnlab refuses the module.

    Example:
        >>> mse = lambda module, x: module(x).square().mean()
        >>> check(nn.Linear(3, 2), mse, torch.ones(4, 3), ways=["eager"])["eager"].error < 1e-4
        True
    """
    require_at_least(1, steps=steps)
    require_at_least(0, tolerance=tolerance)
    if not ways or set(ways) - set(WAYS):
        raise ValueError(f"ways must be a list of some of {', '.join(WAYS)}, got {ways!r}")
    with torch.random.fork_rng(), torch.enable_grad():
        history = list(_plain_loop(_WithLoss(_copy(module), loss), batch, steps))
        return {
            way: _compare(way, _WithLoss(_copy(module), loss), batch, history, tolerance)
            for way in ways
        }


class _WithLoss(nn.Module):
    """A module and its loss as one module, so that the loss can call any of its methods."""

    def __init__(self, module: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self.loss = lambda *args: loss(*args)  # A loss that is a module must not be registered.

    def forward(self, batch: Tree) -> Tensor:
        return self.loss(self.module, batch)


def _copy(module: nn.Module) -> nn.Module:
    """A deep copy that keeps gradient hooks, and accepts weights computed from other weights."""
    computed = [
        x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor)
    ]
    duplicate = copy.deepcopy(
        module, {id(x): x.detach().clone() for x in computed if not x.is_leaf}
    )
    for own, copied in zip(module.parameters(), duplicate.parameters(), strict=True):
        for hook in modules.gradient_hooks(own):
            copied.register_hook(hook)
    return duplicate


@dataclass(frozen=True)
class _PlainStep:
    """One step of the plain loop. `after` also holds the loss, under that name."""

    lr: float
    before: Values
    after: Values


def _values(module: nn.Module) -> Values:
    return {n: x.detach().clone() for n, x in (*module.named_parameters(), *module.named_buffers())}


def _plain_loop(model: _WithLoss, batch: Tree, steps: int) -> Iterator[_PlainStep]:
    if not model.training or not any(not part.training for part in model.modules()):
        model.train()  # As in `apply`, submodules that were put in eval() by hand stay so.
    draws = _draws_random_numbers(_WithLoss(_copy(model.module), model.loss), batch)
    key = random.key(0, device_of(_values(model)))
    for step in range(steps):
        before, inputs = _values(model), tree.map_tensors(torch.clone, batch)
        model.zero_grad()
        if draws:
            with keyed.keyed(random.fold_in(key, step)) as mode:
                loss = model(inputs)
            for old, new in mode.replaced.values():  # The scope defers assignments to .data.
                old.data = new
        else:
            loss = model(inputs)
        loss.backward()
        trained = [p for p in model.parameters() if p.grad is not None]
        grad_norm = nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None])
        if not (loss.isfinite() and grad_norm.isfinite() and grad_norm > 0):
            raise ValueError(
                f"in a plain loop, the loss is {loss:g} and its gradient {grad_norm:g}"
            )
        lr = STEP_SIZE * max(nn.utils.get_total_norm(trained).item(), 1.0) / grad_norm.item()
        torch.optim.SGD(trained, lr).step()
        yield _PlainStep(lr, before, {"loss": loss.detach()} | _values(model))


def _draws_random_numbers(model: _WithLoss, batch: Tree) -> bool:
    """Whether the model draws random numbers in training."""
    with keyed.keyed(random.key(0)) as mode:
        model(tree.map_tensors(torch.clone, batch))
        return mode.stream is not None and mode.stream.position > 0


def _compare(
    way: str, model: _WithLoss, batch: Tree, history: list[_PlainStep], tolerance: float
) -> Outcome:
    params, apply = functional(model)

    def loss_fn(params: Tree, batch: Tree, key: Tensor, state: Tree) -> Any:
        loss, state = apply(params, batch, key=key, state=state)
        return loss, {}, state

    def init(index: int) -> tuple[Tree, Tree]:
        """The state from which the plain loop took this step."""
        plain = history[index]
        own, buffers = (
            {n: plain.before[n].clone() for n in part} for part in (params, apply.state)
        )
        init_state, _ = make_step(loss_fn, sgd(plain.lr), model_state=buffers, precision="fp32")
        opt_state = init_state(own, random.key(0))
        return own, opt_state | {"step": opt_state["step"] + index}

    step = make_step(loss_fn, sgd(1.0), model_state=apply.state, precision="fp32")[1]
    run: Any = step if way == "eager" else jit(step)
    if way == "vmapped":
        run = jit(torch.func.vmap(step, in_dims=(0, 0, None)))
    worst = 0.0
    for index, plain in enumerate(history):
        # Under vmap, another member is at another step, and must not disturb this one.
        state = tree.stack([init(index - 1), init(index)]) if way == "vmapped" else init(index)
        args = *state, tree.map_tensors(torch.clone, batch)
        try:
            if way != "eager" and run.variant(args, {}) is None:
                return Outcome(None, "since jit is off or its compiler failed")
        except ImpureError:
            raise
        except Exception as error:
            return Outcome(None, f"because of {user_line(error)}")
        result = run(*args)
        new, opt_state, metrics = tree.unstack(result)[1] if way == "vmapped" else result
        ours = plain.before | new | opt_state["model"] | {"loss": metrics["loss"]}
        for name, difference in _errors(ours, plain):
            if not difference <= tolerance:
                raise MismatchError(
                    f"{way} step {index + 1} differs from a plain loop at "
                    f"{name.removeprefix('module.')}, by {difference:.2%} of the plain loop's step"
                )
            worst = max(worst, difference)
    return Outcome(worst)


def _errors(ours: Values, plain: _PlainStep) -> Iterator[tuple[str, float]]:
    """Each leaf's error beyond rounding, over the leaf's change in the plain loop."""
    names = [name for name in (*plain.before, "loss") if name in ours]
    after = {name: plain.after[name].to_dense().cpu().double() for name in names}
    changes = {name: _distance(after[name], plain.before.get(name)) for name in names}
    # A gradient that should be zero, as of a bias before a norm, consists of rounding errors.
    floor = 1e-3 * max(change for name, change in changes.items() if name != "loss")
    for name in names:
        dtype = plain.after[name].dtype
        rounding = 2 * torch.finfo(dtype).eps if dtype.is_floating_point else 0
        excess = _distance(after[name], ours[name]) - rounding * _distance(after[name], None)
        yield name, max(excess, 0.0) / max(changes[name], floor, 1e-30)


def _distance(a: Tensor, b: Tensor | None) -> float:
    """The norm of `a - b`, or of `a` alone. Equal infinities, as in a mask, count as zero."""
    if b is None:
        return a.nan_to_num(0, 0, 0).norm().item()
    b = b.to_dense().cpu().double()
    return (a - b).where(a != b, 0).norm().item()
