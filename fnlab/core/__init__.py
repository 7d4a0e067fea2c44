"""Trees, random keys, modules as functions, gradients, precision and compilation."""
