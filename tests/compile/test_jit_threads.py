"""`jit` from several threads, and the global settings that it must leave as it found them."""

import gc
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.fx.config
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab.compile import matmuls
from fnlab.compile.signature import describe
from fnlab.core import private


def global_settings():
    return (
        torch.get_deterministic_debug_mode(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.fx.config.do_not_emit_stack_traces,
        nn.Module.__call__,
        gc.isenabled(),
        [entry for entry in warnings.filters if entry[2] is FutureWarning],
    )


@pytest.fixture
def frequent_thread_switches():
    """Switch threads very often, to make races likely."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("use_inductor", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_threads_share_one_trace_and_get_their_own_results(
    use_inductor, frequent_thread_switches, monkeypatch
):
    monkeypatch.setattr(matmuls, "prefers_onednn", lambda nodes: True)
    traces, barrier, before = [], threading.Barrier(4), global_settings()

    def step(state, x):
        return (state @ x).tanh() + x

    fast = fnlab.jit(lambda *args: traces.append(1) or step(*args), donate=[0])

    def train(step, seed, wait=lambda: None):
        state, x = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(seed)) / 8
        state = state.clone()
        wait()
        for _ in range(100):
            state = step(state, x)
        return state

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: train(fast, seed, barrier.wait), range(4)))
    assert_close(results, [train(step, seed) for seed in range(4)])
    assert len(traces) == 1
    assert global_settings() == before


def test_a_calls_signature_is_the_same_in_every_thread(frequent_thread_switches):
    arguments = {"b": torch.ones(1), "a": torch.ones(1)}
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: {describe(arguments)[1] for _ in range(1000)}, range(4))
    assert len(set().union(*found)) == 1


def test_threads_trace_different_functions_at_once(frequent_thread_switches):
    modules, x, before = [nn.Linear(4, n) for n in range(1, 5)], torch.ones(4), global_settings()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda module: fnlab.jit(lambda x: module(x))(x), modules))
    assert_close(results, [module(x) for module in modules])
    assert global_settings() == before


def test_another_thread_runs_compiled_code_during_a_trace():
    ready, x, seen = fnlab.jit(lambda x: x + 1), torch.zeros(()), []
    ready(x)

    def slow(y):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: (private.is_tracing(), ready(x).item())).result())
        return y * 2

    fnlab.jit(slow)(x)
    assert seen == [(False, 1.0)]


def test_determinism_lasts_until_the_last_thread_leaves():
    before = global_settings()
    with ThreadPoolExecutor(1) as other:
        with private.deterministic():
            other.submit(private.deterministic().__enter__).result()
        assert torch.are_deterministic_algorithms_enabled()
        other.submit(private.deterministic().__exit__).result()
    assert global_settings() == before


def test_a_failed_trace_changes_no_setting_and_can_be_tried_again():
    problems, before = [KeyError("first")], global_settings()

    def fn(x):
        if problems:
            raise problems.pop()
        return x + 1

    fast = fnlab.jit(torch.func.vmap(fn))
    with pytest.raises(KeyError, match="first"):
        fast(torch.zeros(2))
    assert global_settings() == before
    assert fast(torch.zeros(2)).tolist() == [1, 1]


def test_an_inherited_precision_stays_inherited():
    with matmuls.use_onednn():
        pass
    with torch.backends.flags(fp32_precision="ieee"):
        with matmuls.use_onednn():
            pass
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_a_function_that_computes_in_another_thread_runs_eagerly():
    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sin, x).result() + 1

    x = torch.arange(3.0)
    with pytest.warns(UserWarning, match="in another thread"):
        assert_close(fnlab.jit(fn)(x), x.sin() + 1)
