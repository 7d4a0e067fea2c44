"""`python -m experiments.profile` is `fnlab profile`."""

from collections.abc import Sequence

from fnlab import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run("profile", argv)


if __name__ == "__main__":
    main()
