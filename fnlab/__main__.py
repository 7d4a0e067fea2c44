"""`python -m fnlab` is the `fnlab` command."""

from fnlab.cli import main

if __name__ == "__main__":
    main()
