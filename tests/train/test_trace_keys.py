"""A traced step comes from the cache only where its key covers all of its code."""

import sys
from types import ModuleType

import einops
import pytest

from fnlab.compile import compiler
from fnlab.train import trace_keys


def module_at(path):
    module = ModuleType("made")
    if path:
        module.__file__ = str(path)
    return module


@pytest.fixture
def key(tmp_path, monkeypatch):
    """Gives the key of a fresh process that runs `main`, and has imported `others`."""
    monkeypatch.setattr(trace_keys, "COMMANDS", tmp_path / "experiments")
    monkeypatch.setattr(trace_keys, "STEP_DEPENDENCIES", ["dependency"])
    monkeypatch.syspath_prepend(tmp_path)
    for path in (tmp_path / "experiments/agent.py", tmp_path / "dependency/__init__.py"):
        path.parent.mkdir()
        path.write_text("import fnlab\n")

    def key(main=tmp_path / "experiments/agent.py", width=8, system="agent", **others):
        compiler.source_hash.cache_clear()
        loaded = {name: module_at(path) for name, path in (others | {"__main__": main}).items()}
        process = ModuleType("sys")
        vars(process).update(vars(sys), modules=loaded | {"einops": einops})
        monkeypatch.setattr(trace_keys, "sys", process)
        return trace_keys.trace_key(system, {"width": width})

    return key


@pytest.mark.parametrize("edited", ["experiments/agent.py", "dependency/__init__.py"])
def test_a_commands_key_changes_with_its_config_and_its_code(key, tmp_path, edited):
    first = key()
    assert first is not None and key() == first and key(width=9) != first
    (tmp_path / edited).write_text("WIDTH = 2\n")
    assert key() not in (first, None)


def test_there_is_no_key_where_other_code_may_run(key, tmp_path):
    assert key(main=tmp_path / "script.py") is None
    assert key(system="mine") is None  # Another package's system, under the fnlab command.
    assert key(main=None) is None  # A notebook.
    assert key(my_model=tmp_path / "my_model.py") is None
    (tmp_path / "experiments/agent.py").write_text("def step():\n    from my_model import Net\n")
    assert key() is None
