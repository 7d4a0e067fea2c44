"""What `jit` accepts, caches and donates, and how it rewrites a graph."""

import dataclasses
import inspect
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from fnlab.compile import jit as jit_module
from fnlab.compile.timer import CompileTimer
from fnlab.core import private


def test_new_shapes_dtypes_and_constants_give_right_results():
    def fn(x, factor, *, mode):
        return {"y": x * factor if mode == "times" else x / factor, "mode": mode}

    fast = fnlab.jit(fn)
    for x in (torch.arange(3), torch.arange(4.0) + 1):
        for factor, mode in [(1, "times"), (1.0, "times"), (2, "times"), (0.0, "/"), (-0.0, "/")]:
            got, expected = fast(x, factor, mode=mode), fn(x, factor, mode=mode)
            assert_close(got["y"], expected["y"], equal_nan=True)
            assert got["mode"] == mode


def test_it_keeps_the_functions_signature_and_docstring():
    def scale(x: torch.Tensor, *, self: float = 2.0) -> torch.Tensor:
        """Multiply."""
        return x * self

    fast = fnlab.jit(scale)
    assert inspect.signature(fast) == inspect.signature(scale)
    assert (fast.__name__, fast.__doc__) == ("scale", "Multiply.")
    assert fast(torch.ones(()), self=3.0) == 3


def test_a_timer_counts_only_the_compilations_inside_it():
    fast, outer, inner = fnlab.jit(lambda x: x + 1), CompileTimer(), CompileTimer()
    with outer.running():
        fast(torch.ones(1))
        first = outer.seconds
        fast(torch.ones(1))
        assert outer.seconds == first > 0
        with inner.running():
            fast(torch.ones(2))
    fast(torch.ones(3))
    assert inner.seconds > 0 and outer.seconds == first + inner.seconds


def test_python_runs_once_and_closed_over_tensors_stay_live():
    calls, offset = [], torch.ones(2)
    fast = fnlab.jit(lambda x: calls.append(1) or x + offset + torch.tensor([1.0, 2.0]))
    fast(torch.zeros(2))
    offset.mul_(5)
    assert_close(fast(torch.zeros(2)), torch.tensor([6.0, 7.0]))
    assert calls == [1]


def test_it_composes_with_transforms_on_either_side():
    fast, x = fnlab.jit(lambda x: x.sin().sum()), torch.randn(3, 2)
    assert_close(fnlab.grad(fast)(x), x.cos())
    assert_close(torch.func.vmap(fast)(x), x.sin().sum(1))
    assert_close(fnlab.jit(fnlab.grad(fast))(x), x.cos())
    with pytest.warns(UserWarning, match="requires grad"):
        fast(x.requires_grad_()).backward()
    assert_close(x.grad, x.cos())


@pytest.mark.parametrize(
    ("fn", "argument", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, torch.ones(2), "depend on a tensor's values"),
        (lambda x: x[x > 0], torch.ones(2), "depend on a tensor's values"),
        (lambda x: x, {"a": np.ones(2)}, "ndarray at .*a"),
        (lambda x: x, nn.Linear(1, 1), "Linear at"),
        (lambda x: {"out": {x}}, torch.ones(2), "set at out"),
    ],
)
def test_the_error_names_what_cannot_be_traced(fn, argument, message):
    with pytest.raises(ValueError, match=message):
        fnlab.jit(fn)(argument)


def test_new_shapes_run_eagerly_after_too_many_variants():
    calls = []
    fast = fnlab.jit(lambda x: calls.append(private.is_tracing()) or x + 1)
    with pytest.warns(UserWarning, match="pad to a few shapes"):
        for n in range(jit_module.MAX_VARIANTS + 2):
            assert fast(torch.zeros(n)).sum() == n
    assert calls.count(True) == jit_module.MAX_VARIANTS


@pytest.mark.compiled
def test_donation_reuses_memory_and_survives_aliases():
    def fn(state, x):
        new = {"a": state["b"][:], "b": state["a"] + x, "c": state["a"].T, "d": state["d"]}
        return new, state["b"][0]

    fast, x = fnlab.jit(fn, donate=[0]), torch.randn(4, 4)
    state = {name: torch.randn(4, 4) for name in "abcd"}
    expected, addresses = (
        tree.map(torch.clone, fn(state, x)),
        tree.map(torch.Tensor.data_ptr, state),
    )
    got = fast(state, x)
    assert_close(got, expected)
    assert tree.map(torch.Tensor.data_ptr, got[0]) == addresses

    shared, before = torch.randn(4, 4), x.clone()
    state = {"a": shared, "b": shared, "c": x, "d": torch.randn(4, 4).T}
    expected = tree.map(torch.clone, fn(state, x))
    assert_close(fast(state, x), expected)
    assert_close(x, before)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, 128), nn.BatchNorm1d(128)
        self.block = nn.Sequential(nn.Linear(128, 96), nn.Dropout(0.2), nn.Tanh())
        self.head = nn.Linear(96, 5)

    def forward(self, ids):
        return self.head(fnlab.remat(self.block)(self.norm(self.embed(ids))))


@pytest.mark.compiled
def test_a_whole_step_matches_eager_and_repeats_to_the_bit():
    params, apply = fnlab.functional(Net())

    def loss_fn(params, ids, key, state):
        logits, state = apply(params, ids, key=key, state=state)
        return F.cross_entropy(logits, ids), {}, state

    init, step = fnlab.make_step(
        loss_fn, optim.sgd(0.1, 0.9), model_state=apply.state, gradient=fnlab.accumulate(3)
    )
    start, ids = (params, init(params, random.key(0))), torch.randint(5, (3 * 2048,))
    before = tree.map(torch.clone, start)

    def train(step):
        return step(*step(*start, ids)[:2], ids)

    fast = fnlab.jit(step)
    first = train(fast)
    assert_close(first, train(step), atol=1e-5, rtol=1e-4)
    for _ in range(5):
        assert_close(train(fast), first, atol=0, rtol=0)
    assert_close(start, before, atol=0, rtol=0)


@pytest.mark.compiled
def test_the_path_for_other_devices_needs_no_library(monkeypatch):
    monkeypatch.setattr("fnlab.compile.compiler.makes_libraries", lambda tensors: False)
    x = torch.randn(8)
    expected = x + random.normal(random.key(3), (8,))
    fast = fnlab.jit(lambda x, key: x + random.normal(key, (8,)), donate=[0])
    assert fast(x, random.key(3)).data_ptr() == x.data_ptr()
    assert_close(x, expected)


def run_script(script, **env):
    env = os.environ | {"FNLAB_JIT": "on"} | env
    command = [sys.executable, "-c", "import sys, torch, fnlab\n" + textwrap.dedent(script)]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True)


def test_a_cached_trace_starts_without_the_compiler_and_a_damaged_one_is_rebuilt(tmp_path):
    script = """
        fast = fnlab.jit(lambda x: {"y": x.cumsum(0) * torch.tensor([2.0, 3.0])}, cache_key="a")
        print(fast(torch.ones(2))["y"].tolist(), "torch._inductor" in sys.modules)
    """
    assert run_script(script, FNLAB_CACHE=str(tmp_path)).stdout == "[2.0, 6.0] True\n"
    assert run_script(script, FNLAB_CACHE=str(tmp_path)).stdout == "[2.0, 6.0] False\n"
    (library,) = tmp_path.rglob("*.so")
    library.write_bytes(library.read_bytes()[:1000])
    assert run_script(script, FNLAB_CACHE=str(tmp_path)).stdout == "[2.0, 6.0] True\n"


def test_with_no_compiler_it_warns_once_and_runs_eagerly(tmp_path):
    script = """
        for n in (2, 3):
            print(fnlab.jit(lambda x: x.exp().sum())(torch.zeros(n)).item())
    """
    result = run_script(script, CXX=str(tmp_path / "absent"), FNLAB_CACHE=str(tmp_path))
    assert result.stdout == "2.0\n3.0\n"
    assert result.stderr.count("runs eagerly") == 1
    assert "compiler" in result.stderr


def test_the_order_of_a_dict_and_the_types_in_a_dataclass_are_in_the_signature():
    fast = fnlab.jit(lambda parts, box: torch.cat(list(parts.values())) * box.gain)
    box = dataclasses.make_dataclass("Box", ["gain"], frozen=True)
    a, b = torch.tensor([0]), torch.tensor([1])
    assert_close(fast({"a": a, "b": b}, box(1)), torch.tensor([0, 1]))
    assert_close(fast({"b": b, "a": a}, box(1)), torch.tensor([1, 0]))
    assert_close(fast({"b": b, "a": a}, box(1.0)), torch.tensor([1.0, 0.0]))


def test_a_donated_state_keeps_its_addresses_when_a_metric_is_one_of_its_leaves():
    init, step = fnlab.make_step(lambda p, x, key: (p @ x, {}), optim.sgd(0.1), precision="fp16")
    state = (torch.ones(2), init(torch.ones(2), random.key(0)))
    *new, metrics = fnlab.jit(step, donate=(0, 1))(*state, torch.ones(2))
    assert tree.map(torch.Tensor.data_ptr, tuple(new)) == tree.map(torch.Tensor.data_ptr, state)
    assert (metrics["loss_scale"], new[1]["loss_scale"]["scale"]) == (2**16, 2**15)


def test_a_large_gradient_is_freed_before_the_next_is_made():
    def signs(x, ys, total):
        products = [x.T @ y for y in ys]
        return [(p > 0) for p in products], total + sum(p.square().sum() for p in products)

    args = torch.randn(2, 1024), list(torch.randn(3, 2, 512)), torch.zeros(())
    fast = fnlab.jit(signs)
    torch.testing.assert_close(fast(*args), signs(*args))
    stages = fast.variant(args, {}).program.block
    assert [sum(name.startswith("gt") for name in x.outputs) for x in stages[:3]] == [1, 1, 1]


def test_a_wide_activation_does_not_cut_a_step_into_stages():
    fast = fnlab.jit(lambda x, ws: [(x @ w).relu().sum() for w in ws])
    args = torch.randn(1024, 2), list(torch.randn(3, 2, 512))
    assert len(fast.variant(args, {}).program.block) == 1


def test_large_products_keep_full_precision_and_restore_torchs_settings():
    a, b = torch.randn(2, 4, 256, 256)
    got = fnlab.jit(lambda a, b: (a @ b, a[0].T @ b[0]))(a, b)
    exact = a.double() @ b.double(), a[0].T.double() @ b[0].double()
    assert_close(got, exact, atol=2e-4, rtol=0, check_dtype=False)
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_16_bit_product_feeds_the_next_without_passing_through_float32(monkeypatch):
    monkeypatch.setattr("fnlab.compile.rewrites.cpu_has_bf16", lambda: True)

    def fn(x, w):
        y = x @ w
        return y.view(4, 16).T @ x.view(4, 16), y

    mixed, args = fnlab.with_precision(fn, torch.bfloat16), tuple(torch.randn(2, 8, 8))
    fast = fnlab.jit(mixed)
    assert_close(fast(*args), mixed(*args), atol=0, rtol=0)
    (stage,) = fast.variant(args, {}).program.block
    assert stage.kernel.source.count("dtype = torch.bfloat16") == 3  # Casts of x, w and x.


def test_a_copy_through_float32_stays_a_copy():
    def changed_later(x):
        y = x * 1
        wide = y.float()
        torch._foreach_add_([y], 1)
        return wide.bfloat16() * 1

    x = torch.ones(2, 2, dtype=torch.bfloat16)
    assert_close(fnlab.jit(changed_later)(x), x)
    assert fnlab.jit(lambda x: x.T.float().bfloat16()[0])(x).data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    ("fn", "synchronizes"), [(torch.linalg.eigvalsh, True), (torch.norm, False)]
)
def test_a_program_knows_whether_it_calls_a_solver(fn, synchronizes):
    assert (
        fnlab.jit(lambda x: fn(x)).variant((torch.eye(3),), {}).program.synchronizes == synchronizes
    )
