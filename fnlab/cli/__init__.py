"""The command line. It loads torch only once the options have been parsed, for a quick `--help`."""

from fnlab.cli.commands import main, run

__all__ = ["main", "run"]
