"""Trees, random keys, modules as functions, gradients, precision and compilation."""

lazy from fnlab.core import random as random, tree as tree
