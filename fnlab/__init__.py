"""JAX's way of training, in PyTorch. Names load on first use, so `--help` needs no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
