"""Settings for the examples in docstrings, which lie outside tests/."""

import pytest


@pytest.fixture(autouse=True)
def quick_doctests(request, monkeypatch, tmp_path_factory):
    """In a doctest, `jit` traces but skips the slow compiler, and leaves the user's cache alone."""
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.setenv("FNLAB_JIT", "trace")
        monkeypatch.setenv("FNLAB_CACHE", str(tmp_path_factory.getbasetemp() / "doctest-cache"))
