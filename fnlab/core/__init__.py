"""Trees, random keys, modules as functions, gradients, remat, scan and precision."""
