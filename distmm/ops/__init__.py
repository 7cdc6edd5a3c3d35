"""The operations.

Importing this registers their operators and the kernels made of them, and enables `Group.prepare`.
"""

from distmm.ops import composed, operators, preparation

__all__ = ["composed", "operators", "preparation"]
