import pytest
import torch

from fnlab.core.extras import is_out_of_memory, require


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(ValueError, match="pip install absent_package"):
        require("absent_package")


def test_only_a_failed_allocation_is_out_of_memory():
    with pytest.raises(RuntimeError) as failed:
        torch.empty(2**58)
    with pytest.raises(RuntimeError, match="memory") as other:
        torch.zeros(1).expand(2).add_(1)
    assert is_out_of_memory(failed.value) and not is_out_of_memory(other.value)
    assert is_out_of_memory(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"))


def test_an_extra_that_is_too_new_names_the_version_to_install(monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ValueError, match='pip install "tokenizers<1"'):
        require("tokenizers")
