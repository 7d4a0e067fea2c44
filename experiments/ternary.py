"""`python -m experiments.ternary` is `fnlab ternary`."""

from collections.abc import Sequence

from fnlab import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run("ternary", argv)


if __name__ == "__main__":
    main()
