"""The `fnlab` command: choosing what to run, and ending on bad input with one plain line."""

import gc
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
lazy from importlib.metadata import version

from fnlab.cli.parsing import parse, parse_given
from fnlab.core.contention import sharing_the_cores
from fnlab.core.extras import is_out_of_memory
from fnlab.train.lookup import find_system, system_names
from fnlab.train.system import Export, System
lazy from fnlab.train.configs import read_config
lazy from fnlab.train.running import train

# The commands that train no model. Each is a dataclass of options with a method `execute()`.
TOOLS = {"profile": "fnlab.cli.profile:Profile", "size": "fnlab.train.agent.sizes:Size"}


def main(argv: Sequence[str] | None = None) -> None:
    """Run `fnlab NAME ...`.

    Args:
        argv: The words after `fnlab`. By default, those of this process.

    Example:
        ```python
        fnlab.cli.main(["agent", "--config", "nano", "--num_steps", "100"])
        ```
    """
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(f"fnlab {version('fnlab')}")
    elif name in TOOLS or name in system_names():
        run(name, args)
    else:
        sys.exit(f"error: there is no command {name}\n{_usage()}")


def run(system: str | System, argv: Sequence[str] | None = None) -> None:
    """Run one system's command line: training, or the verb that comes first.

    Args:
        system: A `System`, or the name of a command.
        argv: The words after the name. By default, those of this process.

    Raises:
        SystemExit: On bad input, with a message that names the cause.

    Example:
        ```python
        if __name__ == "__main__":
            fnlab.cli.run(MY_SYSTEM)
        ```
    """
    args = list(sys.argv[1:] if argv is None else argv)
    with _plain_errors(), sharing_the_cores():
        if isinstance(system, str) and system in TOOLS:
            parse(pkgutil.resolve_name(TOOLS[system]), f"fnlab {system}", args).execute()
        else:
            _run_system(find_system(system), args)


def _run_system(system: System, args: list[str]) -> None:
    verb = args.pop(0) if args and not args[0].startswith("-") else ""
    program = f"fnlab {system.name}"
    commands = dict(system.commands)
    commands.setdefault("export", Export)
    if verb in commands:
        command = parse(commands[verb], f"{program} {verb}", args)
        with _lasting_imports():
            read_config(command.run, system.name)  # Refuses a run of another system.
        command.execute(system.load(command.run, command.device))
        return
    if verb in system.training_verbs:
        if args and not args[0].startswith("-"):
            args.insert(0, f"--{system.training_verbs[verb]}")
        elif not {"-h", "--help", "--resume"} & {*args}:
            raise ValueError(f"{verb} takes a run's folder or an export first, and then options")
    elif verb:
        verbs = ", ".join([*commands, *system.training_verbs])
        raise ValueError(
            f"{system.name} has no verb {verb}: its verbs are {verbs}. To train, give options "
            f"alone, as in {program} --data PATH"
        )
    given = parse_given(system.options, program, args)
    with _lasting_imports():
        training = train  # This is where the lazy import happens.
    training(system, system.interpret(given))


def _usage() -> str:
    lines = ["usage: fnlab NAME [OPTIONS], fnlab NAME --help, or fnlab --version"]
    described = {name: find_system(name) for name in system_names()}
    described |= {name: pkgutil.resolve_name(place) for name, place in TOOLS.items()}
    for name, command in described.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        lines.append(f"  {name:9} {summary}")
    return "\n".join(lines)


@contextmanager
def _lasting_imports() -> Iterator[None]:
    """If the block is the first to import torch, keep the garbage collector off its objects.

    Searching them, as they are made and again at exit, is a fifth of a short command's time.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Bad input ends the process without a traceback, except under `python -X dev`."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        is_expected = isinstance(error, ValueError | OSError) or is_out_of_memory(error)
        if sys.flags.dev_mode or not is_expected:
            raise
        if is_out_of_memory(error):
            sys.exit("error: out of memory: try a smaller batch or model, or a larger --accum")
        if isinstance(error, FileExistsError):
            sys.exit(f"error: {error.filename} exists: choose another name")
        if isinstance(error, OSError) and error.strerror and error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")
