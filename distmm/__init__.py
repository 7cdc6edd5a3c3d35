"""Matmul across GPUs, with the transfer hidden behind the arithmetic.

The names here and in `distmm.testing` are the public interface; all other modules are private.
"""

from distmm import testing
from distmm.errors import (
    DistmmError,
    FallbackError,
    MismatchError,
    PeerTimeoutError,
    RegistrationError,
)
from distmm.group.group import Group
from distmm.group.start import init
from distmm.kernels.call import MatmulCall, ReduceScatterCall
from distmm.ops.dispatch import Explanation, explain
from distmm.ops.matmul import matmul
from distmm.ops.reduce_scatter import matmul_reduce_scatter
from distmm.registry import Device, register, select

__version__ = "0.1.0"

__all__ = [
    "Device",
    "DistmmError",
    "Explanation",
    "FallbackError",
    "Group",
    "MatmulCall",
    "MismatchError",
    "PeerTimeoutError",
    "ReduceScatterCall",
    "RegistrationError",
    "explain",
    "init",
    "matmul",
    "matmul_reduce_scatter",
    "register",
    "select",
    "testing",
]
