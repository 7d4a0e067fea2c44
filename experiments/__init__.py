"""One short module for each command, to run it from a checkout."""
