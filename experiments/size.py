"""`python -m experiments.size` is `fnlab size`."""

from collections.abc import Sequence

from fnlab import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run("size", argv)


if __name__ == "__main__":
    main()
