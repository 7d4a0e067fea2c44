"""Kinds of ordinary PyTorch code that a trace could get wrong with no error."""

import functools
import random as python_random
import tempfile
import threading
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fnlab
from fnlab.compile.program import Loop
from fnlab.core import private, settings
from fnlab.core.errors import ImpureError


def total(x):
    return fnlab.scan(lambda carry, row: (carry + row.sum(), carry), x.sum() * 0, x)[0]


def writes_between_scans(x):
    local = x.T * 2
    row = local[1]
    local[0] = total(x)
    local.mul_(total(local))
    return local + total(x), row


def writes_in_a_body(x):
    seen = torch.zeros(4)
    return fnlab.scan(lambda carry, row: (carry.add_(row), seen.add_(1) * 1), x[0] * 1, x), seen


def keeps_tensors_in_a_list(x):
    kept = []
    fnlab.scan(lambda carry, row: (carry + row, kept.append(carry * 2) or row), x[0], x)
    return kept


def assigns_data(x):
    local = x * 2
    local.data = x[0] + 1
    return local * 3


@pytest.mark.parametrize(
    "fn", [writes_between_scans, writes_in_a_body, keeps_tensors_in_a_list, assigns_data]
)
def test_side_effects_on_local_tensors_are_kept(fn):
    x = torch.randn(3, 4)
    assert_close(fnlab.jit(fn)(x), fn(x))


def test_a_write_around_a_scan_does_not_unroll_it():
    variant = fnlab.jit(writes_between_scans).variant((torch.ones(3, 4),), {})
    assert sum(isinstance(part, Loop) for part in variant.program.block) == 3


def test_a_write_to_a_closed_over_tensor_happens_once_a_call():
    count = torch.zeros(())
    fast = fnlab.jit(lambda x: x * count.add_(1))
    assert [fast(torch.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_a_write_to_an_input_is_seen_through_another_that_shares_its_memory():
    fast, x = fnlab.jit(lambda a, b: a.add_(1) + b), torch.zeros(3)
    assert fast(torch.zeros(3), torch.zeros(3)).tolist() == [1, 1, 1]
    with pytest.warns(UserWarning, match="shares its memory"):
        assert fast(x, x[:]).tolist() == [2, 2, 2]


def test_autograd_learns_of_a_write_to_what_it_saved():
    x, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (x * weight).sum()
    fnlab.jit(lambda x: x.mul_(2))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_strides_decide_whether_reshape_copies():
    fast = fnlab.jit(lambda x: x.reshape(-1).zero_())
    plain, transposed = torch.ones(2, 3), torch.ones(3, 2).T
    fast(plain), fast(transposed)
    assert (plain.sum(), transposed.sum()) == (0, 6)


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.item,
        torch.Tensor.tolist,
        bool,
        float,
        int,
        lambda w: (w * 2).item(),
        lambda w: (w * torch.tensor(2.0)).item(),
        lambda w: w.data.item(),
        lambda w: float(w.numpy()),
        lambda w: float(np.asarray(w)),
        lambda w: torch.tensor([w]),
        lambda w: torch.as_tensor(data=[w]),
    ],
)
def test_reading_a_closed_over_tensors_value_is_refused_at_its_line(read):
    weight = torch.tensor(2.0)

    def users_function(x):
        return x * read(weight)

    with pytest.raises(ValueError, match="depend on a tensor's values") as caught:
        fnlab.jit(users_function)(torch.ones(2))
    assert "in users_function" in "".join(traceback.format_exception(caught.value))
    assert not private.is_tracing()
    assert fnlab.jit(lambda x: x * torch.tensor(3.0).item())(weight) == 6


@pytest.mark.parametrize("use", [lambda w: w, lambda w: w.data, lambda w: w.detach()[:]])
def test_a_swap_of_a_closed_over_tensors_data_is_followed(use):
    weight, traces = nn.Parameter(torch.ones(2)), []
    fast = fnlab.jit(lambda x: traces.append(1) or x * use(weight), cache_key="swap")
    for new in (torch.ones(2), torch.randn(2), torch.randn(3, 2), torch.randn(2).double()):
        weight.data = new
        assert_close(fast(torch.ones(2)), new)
    assert len(traces) == 3


def attends(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)


@pytest.mark.parametrize(
    ("context", "fn"),
    [
        (lambda: torch.autocast("cpu"), lambda x: x @ x.T),
        (lambda: torch.autocast("cpu", torch.float16), lambda x: x @ x.T),
        (lambda: torch.autocast("cpu"), torch.autocast("cpu", enabled=False)(lambda x: x @ x.T)),
        (lambda: torch.device("meta"), lambda x: torch.tensor(torch.ones(1).is_meta, device="cpu")),
        (torch.inference_mode, lambda x: F.linear(x, x) + torch.is_inference_mode_enabled()),
        (lambda: sdpa_kernel(SDPBackend.MATH), attends),
    ],
)
def test_a_trace_is_used_only_under_the_settings_that_it_was_made_under(context, fn):
    fast, x = fnlab.jit(fn), torch.randn(3, 4)
    for _ in range(2):
        with context():
            assert_close(fast(x), fn(x))
        assert_close(fast(x), fn(x))
    assert len(fast._variants) == 2


def test_the_default_dtype_is_in_the_signature():
    fast, x = fnlab.jit(lambda x: x / 3), torch.arange(3)
    assert fast(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(fast(x), x / 3, atol=0, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_precision_that_the_function_sets_is_in_force_when_it_runs():
    kind, seen = ("cpu", "conv"), []

    def exact(x):
        with settings.fp32_precisions({kind: "ieee"}):
            return F.conv1d(x, x)

    x, before = torch.ones(1, 1, 2), settings.fp32_precision(kind)
    variant = fnlab.jit(exact).variant((x,), {})
    variant.program = lambda tensors: seen.append(settings.fp32_precision(kind))
    variant.runner()([x])
    assert (seen, settings.fp32_precision(kind)) == (["ieee"], before)


def test_cudas_precision_is_part_of_a_signature():
    with settings.fp32_precisions({("cuda", "conv"): "ieee"}):
        exact = settings.for_tracing(on_cuda=True)
    assert exact != settings.for_tracing(on_cuda=True)


def test_cudas_attention_backward_becomes_a_strictly_deterministic_operator():
    name = "_scaled_dot_product_flash_attention_for_cpu_backward"
    ((op, strict),) = private._strictly_deterministic(name).items()
    q, seen = torch.randn(1, 2, 3, 4), []
    args = (q, q, q, q, *private.flash_forward(q, q, q, None), 0.0, False)
    with private.deterministic(), torch.library._scoped_library("aten", "IMPL") as library:
        expected = op(*args)
        mode = torch.get_deterministic_debug_mode
        library.impl(name, lambda *_, **__: seen.append(mode()) or expected, "CPU")
        assert_close(strict(*args), expected)
        assert (seen, mode()) == ([2], 1)  # Mode 2 is strict, and mode 1 only warns.
    assert len(private.STRICT_ATTENTION) == 2


def generator_states():
    return python_random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda: python_random.random(), "random.random"),
        (lambda: python_random.choice([1, 2]), "random.choice"),
        (functools.partial(python_random.uniform, 0, 1), "random.uniform"),
        (lambda: np.random.beta(0.2, 0.2), "numpy.random.beta"),
        (lambda: int(np.random.permutation(3)[0]), "numpy.random.permutation"),
        (lambda: sum(map(np.random.uniform, [0.5])), "numpy.random.uniform"),
    ],
)
def test_a_global_generator_is_refused_by_name_and_left_as_it_was(draw, name):
    def users_function(x):
        return x * draw()

    before = generator_states()
    with pytest.raises(ImpureError, match=f"follow {name}:") as caught:
        fnlab.jit(users_function)(torch.ones(2))
    assert generator_states() == before
    assert "in users_function" in "".join(traceback.format_exception(caught.value))


def test_other_generators_and_other_threads_are_not_refused():
    def fn(x):
        thread = threading.Thread(target=lambda: (python_random.random(), np.random.rand()))
        thread.start()
        thread.join()
        tempfile.TemporaryDirectory().cleanup()
        return x * python_random.Random(0).random() * np.random.RandomState(0).rand()

    assert_close(fnlab.jit(fn)(torch.ones(2)), fn(torch.ones(2)))


def higher_order(x, weight, rnn):
    """`cond`, forward-mode gradients and an LSTM: alone, differentiated, and under `vmap`."""
    params = {name: p.detach() for name, p in rnn.named_parameters()}

    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x.sum().sqrt() * weight, torch.cos, (x,)).sum()

    def curved(x):
        return (x.sin() * x.sum()).square().sum() + ((x - torch.inf) * weight.abs()).exp().sum()

    def recurrent(params, x):
        return functional_call(rnn, params, (x[:, None],))[0].square().sum()

    def plain_branching(x):
        return (x.sum().sqrt() * weight if x.sum() > 0 else x.cos()).sum()

    if private.is_tracing():
        each = lambda fn: vmap(fn)(x)  # noqa: E731
    else:
        each = lambda fn: fnlab.tree.stack([fn(row) for row in x])  # noqa: E731
        branching = plain_branching
    return (
        [branching(row) for row in x],
        each(grad(branching)),
        each(hessian(curved)),
        jacfwd(lambda x: x.softmax(0) * x)(x[0]),
        rnn(x.T[:, :1])[0].detach(),
        fnlab.grad(recurrent)(params, x[0]),
        each(lambda row: grad(recurrent)(params, row)),
    )


@pytest.mark.parametrize("use_inductor", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_cond_hessians_and_an_lstm_under_a_bare_jit(use_inductor):
    fn = functools.partial(higher_order, weight=torch.randn(2), rnn=nn.LSTM(1, 3))
    x = torch.tensor([[1.0, 2.0], [-3.0, 1.0]])
    assert_close(fnlab.jit(fn)(x), fn(x), atol=1e-4, rtol=1e-4)


@pytest.mark.compiled
def test_compiled_code_rounds_and_draws_as_eager_code_does():
    def fn(x):
        narrow = x.bfloat16()
        errors = [
            x - narrow.float(),
            x - x.half().float(),
            x.double() / 3 - (x.double() / 3).float(),
        ]
        return errors, (narrow * narrow + narrow).float(), torch.rand(8)

    x, before, results = torch.randn(64), generator_states(), []
    for run in (fnlab.jit(fn), fn):
        torch.manual_seed(1)
        results.append(run(x))
    assert_close(*results, atol=0, rtol=0)
    assert generator_states() == before


@pytest.mark.compiled
def test_a_stage_with_nothing_to_compute_works_on_the_path_for_other_devices(monkeypatch):
    monkeypatch.setattr("fnlab.compile.compiler.makes_libraries", lambda tensors: False)
    x = torch.randn(2, 3)
    for fn in (lambda x: x.T[0], lambda x: x * 1, lambda x: x.new_empty(0), total):
        assert_close(fnlab.jit(fn, cache_key=repr(fn))(x), fn(x))


@pytest.mark.parametrize("mode", ["trace", pytest.param("on", marks=pytest.mark.compiled)])
def test_without_bf16_instructions_a_product_is_rounded_once(mode, monkeypatch):
    monkeypatch.setattr("fnlab.compile.rewrites.cpu_has_bf16", lambda: False)
    # Small whole numbers make the float32 sums exact, and too long for bfloat16.
    x, w = torch.randint(-99, 99, (2, 40, 40)).float()
    result = fnlab.jit(lambda x, w: ((x + 0.01).bfloat16() @ w.bfloat16().T).float())(x + 400, w)
    assert torch.equal(result, ((x + 400.01).bfloat16().float() @ w.T).bfloat16().float())


@pytest.mark.parametrize("mode", ["trace", pytest.param("on", marks=pytest.mark.compiled)])
@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b, c: (a + 1, a, b),
        lambda a, b, c: (b, c, a),
        lambda a, b, c: (b.clone(), a.clone().add_(1), a.flip(0)),
    ],
)
def test_a_donated_value_may_move_to_another_donated_input(fn, mode, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", mode)
    args = [torch.randn(2) for _ in range(3)]
    expected = fn(*map(torch.clone, args))
    assert_close(fnlab.jit(fn, donate=(0, 1, 2))(*args), expected)


@pytest.mark.compiled
def test_a_later_call_does_not_overwrite_an_earlier_result():
    def fn(x):
        hidden = (x @ x).tanh() @ x
        return hidden.T, hidden.sum(0).softmax(0), (hidden.cos() @ x).flatten()[1:]

    fast, (first, second) = fnlab.jit(fn), torch.randn(2, 4, 4)
    results = fast(first), fast(second)
    assert_close(results, (fn(first), fn(second)))
