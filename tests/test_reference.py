"""Every public name has a docstring, and a place in the API reference."""

import ast
import re
from pathlib import Path

import griffe
import pytest

ROOT = Path(__file__).parent.parent
LISTED = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def package():
    """The source of fnlab as mkdocstrings reads it, with nothing imported."""
    return griffe.load("fnlab", search_paths=[ROOT], allow_inspection=False)


def exported_names(module):
    """A package exports its `__all__` or its `import x as x` names, and a module its functions."""
    if module.exports:
        return [str(name) for name in module.exports]
    if module.filepath.name != "__init__.py":
        own = (name for name, function in module.functions.items() if not function.is_alias)
        return [name for name in own if not name.startswith("_")]
    nodes = ast.walk(ast.parse(module.source))
    return [node.name for node in nodes if isinstance(node, ast.alias) and node.asname == node.name]


def public_paths(module, path):
    for name in exported_names(module):
        if (member := module[name]).is_module:
            submodule = member.final_target if member.is_alias else member
            yield from public_paths(submodule, f"{path}.{name}")
        else:
            yield f"{path}.{name}"


def test_every_public_name_is_in_the_reference(package):
    public = set(public_paths(package, "fnlab"))
    assert {"fnlab.jit", "fnlab.tree.stack", "fnlab.methods.ternary.pack"} <= public
    assert sorted(public - set(LISTED)) == []


def test_every_name_in_the_reference_has_a_docstring(package):
    assert [path for path in LISTED if not package[path.removeprefix("fnlab.")].docstring] == []
