"""`python -m experiments.forecast` is `fnlab forecast`."""

from collections.abc import Sequence

from fnlab import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run("forecast", argv)


if __name__ == "__main__":
    main()
