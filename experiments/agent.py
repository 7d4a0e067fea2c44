"""`python -m experiments.agent` is `fnlab agent`."""

from collections.abc import Sequence

from fnlab import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run("agent", argv)


if __name__ == "__main__":
    main()
