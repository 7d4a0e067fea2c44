"""`fnlab NAME ...` is `python -m experiments.NAME ...`."""

import importlib.metadata
import pkgutil
import sys

import experiments


def main() -> None:
    names = [found.name for found in pkgutil.iter_modules(experiments.__path__)]
    modules = {n: importlib.import_module(f"experiments.{n}") for n in names if n != "__main__"}
    name, *args = sys.argv[1:] or ["--help"]
    if name in modules:
        return modules[name].main(args)
    if name == "--version":
        return print(f"fnlab {importlib.metadata.version('fnlab')}")
    lines = (f"  {n:10}{str(module.__doc__).splitlines()[0]}" for n, module in modules.items())
    usage = "\n".join(
        ["usage: fnlab NAME [OPTIONS], fnlab NAME --help, or fnlab --version", *lines]
    )
    if name not in ("-h", "--help"):
        sys.exit(f"error: there is no command {name}\n{usage}")
    print(usage)


if __name__ == "__main__":
    main()
