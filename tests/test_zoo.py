"""Real architectures train under fnlab as they do in a plain autograd loop."""

import re
from pathlib import Path

import pytest

import fnlab
from tests.zoo import COMPILED_UNDER_VMAP, ZOO

PAGE = Path(__file__).parent.parent / "docs/modules.md"


@pytest.mark.compiled
@pytest.mark.filterwarnings("ignore:There is a performance drop")  # vmap loops over some operators.
@pytest.mark.parametrize("name", ZOO)
def test_an_architecture_trains_as_in_a_plain_loop(name, monkeypatch):
    module, loss, batch = ZOO[name]()
    module.train()
    outcomes = fnlab.check(module, loss, batch, ways=["eager", "compiled"])
    if name not in COMPILED_UNDER_VMAP:  # Compiling all of them twice would take too long.
        monkeypatch.setenv("FNLAB_JIT", "trace")
    outcomes |= fnlab.check(module, loss, batch, ways=["vmapped"])
    assert {way: x.reason for way, x in outcomes.items() if x.error is None} == {}


def test_the_manual_lists_the_zoo():
    section = PAGE.read_text().partition("## Architectures that are checked")[2]
    rows = re.findall(r"^\| (.+) \| (Compiled|Traced) \|$", section, re.MULTILINE)
    assert rows == [(name, "Compiled" if name in COMPILED_UNDER_VMAP else "Traced") for name in ZOO]
    assert len(rows) >= 30
    assert f"these {len(ZOO)} architectures" in section
    assert ZOO.keys() >= COMPILED_UNDER_VMAP
