"""The operations. Importing this registers their operators, and the kernels made of them."""

from distmm.ops import composed, operators

__all__ = ["composed", "operators"]
