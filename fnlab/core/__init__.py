"""Trees, random keys, modules as functions, gradients, precision and compilation."""

from fnlab.core import random, tree

__all__ = ["random", "tree"]
