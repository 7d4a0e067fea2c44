"""Errors that several layers raise or catch."""


class ImpureError(ValueError):
    """A step uses global state that fnlab cannot follow, such as numpy's random generator.

    Running such a step eagerly would not make it repeatable, so `fit` does not fall back on that.
    """
