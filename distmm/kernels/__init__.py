"""The built-in kernels. Importing this package registers them."""

from distmm.kernels import cpu, network, portable
from distmm.kernels.sm90 import matmul, reduce_scatter

__all__ = ["cpu", "matmul", "network", "portable", "reduce_scatter"]
