from . import random as random, tree as tree
