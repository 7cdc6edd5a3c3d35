"""The built-in kernels. Importing this package registers them."""

from distmm.kernels import cpu, families, network, portable

__all__ = ["cpu", "families", "network", "portable"]
