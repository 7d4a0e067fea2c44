"""A missing private API costs speed and one message, and a newer torch is not patched."""

import builtins
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random
from fnlab.compile import jit as jit_module
from fnlab.compile.private import patches
from fnlab.core import private
from fnlab.core.private import attention, compat

PRIVATE_PACKAGES = ("fnlab.core.private", "fnlab.compile.private")


class Without:
    """An object as fnlab sees it once the attribute at the end of `path` has been removed."""

    def __init__(self, real, path):
        self.real, self.path = real, path

    def __getattr__(self, name):
        if [name] == self.path:
            raise AttributeError(name)
        value = getattr(self.real, name)
        return Without(value, self.path[1:]) if name == self.path[0] else value


@contextmanager
def hidden(name):
    """Hide a name from fnlab's private packages alone, since the rest of torch still needs it.

    Yields a list that holds fnlab's warnings once the context has ended.
    """
    module_name, _, attribute = name.rpartition(".")
    real_import = builtins.__import__

    def importing(module, globals=None, locals=None, fromlist=(), level=0):
        ours = (globals or {}).get("__name__", "").startswith(PRIVATE_PACKAGES)
        if ours and module == module_name and attribute in (fromlist or ()):
            raise ImportError(name)
        return real_import(module, globals, locals, fromlist, level)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(compat, "_reported", [])
        jit_module._warn_once.cache_clear()
        patch.setattr(builtins, "__import__", importing)
        for key, module in list(sys.modules.items()):
            if key.startswith(PRIVATE_PACKAGES) and hasattr(module, "torch"):
                patch.setattr(module, "torch", Without(torch, name.split(".")[1:]))
        messages = []
        yield messages
    messages += [str(x.message) for x in caught if "fnlab" in x.filename]


def train():
    """Dropout, remat, a scan, `vmap`, donation and a gradient of a gradient."""
    torch.manual_seed(0)
    params, apply = fnlab.functional(nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Tanh()))

    def loss_fn(params, x, key):
        return fnlab.remat(lambda params: apply(params, x, key=key))(params).sum(), {}

    init, step = fnlab.make_step(loss_fn, optim.sgd(0.1), gradient=fnlab.accumulate(2))
    states = fnlab.tree.stack([(params, init(params, random.key(seed))) for seed in range(2)])
    fast, x = fnlab.jit(torch.func.vmap(step, (0, 0, None)), donate=(0, 1)), torch.randn(4, 2)
    for _ in range(2):
        *states, _ = fast(*states, x)
    return states[0], torch.func.grad(fnlab.grad(lambda x: x**3))(torch.tensor(2.0))


@pytest.fixture(scope="module")
def expected():
    return train()


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._AutoDispatchBelowADInplaceOrView",
        "torch._C._functorch.get_interpreter_stack",
        "torch._C._functorch.CVmapInterpreterPtr",
        "torch._C._functorch._add_batch_dim",
        "torch._C._functorch._remove_batch_dim",
        "torch._C._len_torch_dispatch_stack",
        "torch._C._set_deterministic_algorithms",
        "torch._dispatch.python.enable_python_dispatcher",
        "torch._ops.OpOverload",
        "torch._subclasses.fake_tensor",
        "torch._subclasses.fake_tensor.FakeTensorMode",
        "torch.compiler._compile_session_context",
        "torch.fx.config.do_not_emit_stack_traces",
        "torch.fx.experimental.proxy_tensor._ProxyTensor",
        "torch.fx.experimental.proxy_tensor.make_fx",
        "torch.overrides._get_current_function_mode_stack",
        "torch.utils._python_dispatch.TorchDispatchMode",
    ],
)
def test_training_survives_the_loss_of(name, expected):
    with hidden(name) as messages:
        got = train()
    assert_close(got, expected)
    assert len(messages) == 1, messages


@pytest.mark.parametrize(
    "name",
    [
        "torch._inductor.compile_fx.compile_fx",
        "torch._inductor.cpp_builder.CppBuilder",
        "torch.fx.experimental.symbolic_shapes.ShapeEnv",
        pytest.param("torch._C._dynamo", marks=pytest.mark.compiled),
        pytest.param("torch._inductor.virtualized.V", marks=pytest.mark.compiled),
    ],
)
def test_compiling_survives_the_loss_of(name, monkeypatch, tmp_path):
    monkeypatch.setenv("FNLAB_JIT", "on")
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path))
    with hidden(name) as messages:
        assert fnlab.jit(lambda x: x + 1, cache_key="a")(torch.ones(2)).tolist() == [2, 2]
    assert len(messages) == 1, messages


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("suffix", ["", "_backward"])
def test_attention_survives_the_loss_of_the_fused_kernels(key_heads, suffix):
    (q, grad), (k, v) = torch.randn(2, 2, 4, 3, 8), torch.randn(2, 2, key_heads, 5, 8)
    bias = torch.randn(3, 5).masked_fill(torch.rand(3, 5) < 0.3, -torch.inf)

    def both():
        out = attention.flash_forward(q, k, v, bias)
        return out, attention.flash_backward(grad, q, k, v, *out, bias=bias)

    with hidden(f"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu{suffix}") as messages:
        got = both()
    assert_close(got, both())
    assert len(messages) == 1


def test_copies_survive_the_loss_of_foreach():
    targets, sources = list(torch.zeros(2, 3)), list(torch.randn(2, 3))
    with hidden("torch._foreach_copy_") as messages:
        private.copy_all(targets, sources)
    assert_close(targets, sources)
    assert len(messages) == 1


@pytest.mark.parametrize(("version", "patched"), [("2.16.3+cpu", True), ("2.17.0a0", False)])
def test_only_the_tested_release_is_patched(version, patched, monkeypatch):
    from torch._inductor import lowering

    original = lowering.index_put_impl_
    monkeypatch.setattr(torch, "__version__", version)
    with patches.applied(patches.FOR_CPU):
        assert (lowering.index_put_impl_ is not original) == patched
    assert lowering.index_put_impl_ is original
    assert not compat._reported
