"""The operations. Importing this package registers the kernels that are made of them."""

from distmm.ops import composed

__all__ = ["composed"]
