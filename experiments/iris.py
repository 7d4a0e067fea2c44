"""`python -m experiments.iris` is `fnlab iris`."""

from collections.abc import Sequence

from fnlab import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run("iris", argv)


if __name__ == "__main__":
    main()
