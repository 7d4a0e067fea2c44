"""`python -m experiments.nova` is `fnlab nova`."""

from collections.abc import Sequence

from fnlab import cli


def main(argv: Sequence[str] | None = None) -> None:
    cli.run("nova", argv)


if __name__ == "__main__":
    main()
