"""When a command may take its traced step from the cache, and under what key.

A key must change with all the code that the step runs. That is known only for the commands that
come with fnlab. A script, a notebook or another package may run any code and read any value, so
its step is traced in each process. Its kernels are cached all the same, by their content.
"""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fnlab.compile import compiler
from fnlab.core.files import to_json
from fnlab.train.lookup import BUILT_IN

LIBRARY = Path(__file__).resolve().parent.parent
COMMANDS = LIBRARY.with_name("experiments")
COMMANDS_IMPORT = {"fnlab", "experiments", *sys.stdlib_module_names}
STEP_DEPENDENCIES = ("einops", "optree", "torch.nn")  # Other Python code in a built-in step.


def trace_key(system: str, constants: Mapping[str, Any]) -> str | None:
    """A `cache_key` for a command's functions, or `None` if no key can vouch for their code.

    `constants` has every setting that the functions depend on. `jit` adds fnlab's own source, the
    shapes and the versions.
    """
    if not (system in BUILT_IN and _is_built_in_command() and _only_installed_code_is_loaded()):
        return None
    return f"{system} {_sources_hash()} {to_json(constants)}"


def _is_built_in_command() -> bool:
    """Whether this process is `fnlab NAME`, `python -m fnlab` or `python -m experiments.NAME`."""
    main = _file_of(sys.modules["__main__"])
    if main is None or not (main.parent in (COMMANDS, LIBRARY) or main == _console_script()):
        return False
    # A module that the user has added or edited there may import a model from anywhere.
    return all(set(_imports(path)) <= COMMANDS_IMPORT for path in COMMANDS.rglob("*.py"))


def _only_installed_code_is_loaded() -> bool:
    installed = [Path(sysconfig.get_path(x)).resolve() for x in ("stdlib", "purelib", "platlib")]
    installed += [Path(sys.base_prefix).resolve() / sys.platlibdir, LIBRARY, COMMANDS]
    packages = [module for name, module in list(sys.modules.items()) if "." not in name]
    files = {_file_of(module) for module in packages} - {_console_script()}
    return all(any(map(file.is_relative_to, installed)) for file in files if file)


def _sources_hash() -> str:
    specs = (importlib.util.find_spec(name) for name in STEP_DEPENDENCIES)
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    return " ".join(compiler.source_hash(folder) for folder in (COMMANDS, *folders))


def _imports(path: Path) -> Iterator[str]:
    """The packages that a file imports, also lazily or inside a function."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _console_script() -> Path:
    return Path(sysconfig.get_path("scripts"), "fnlab").resolve()


def _file_of(module: object) -> Path | None:
    """With the links in its folder resolved, but not the file, which installers may link."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).parent.resolve() / Path(file).name if isinstance(file, str) else None
