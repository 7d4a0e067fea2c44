import pytest
import torch


@pytest.fixture(autouse=True)
def compiled_on_cuda(seeded_and_traced, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    monkeypatch.setenv("FNLAB_JIT", "on")


@pytest.fixture
def replays(monkeypatch):
    """Grows by one at each replay of a CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(id(g)) or replay(g))
    return seen
