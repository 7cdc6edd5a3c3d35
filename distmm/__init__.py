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
from distmm.kernels.call import AllGatherCall, AllReduceCall, MatmulCall, ReduceScatterCall
from distmm.ops.all_gather import all_gather_matmul
from distmm.ops.all_reduce import matmul_all_reduce, matmul_all_reduce_norm
from distmm.ops.dispatch import Explanation, explain
from distmm.ops.matmul import matmul
from distmm.ops.reduce_scatter import matmul_reduce_scatter, matmul_reduce_scatter_norm
from distmm.ops.writer import Writer
from distmm.registry import Device, register, select

__version__ = "0.1.0"

__all__ = [
    "AllGatherCall",
    "AllReduceCall",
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
    "Writer",
    "all_gather_matmul",
    "explain",
    "init",
    "matmul",
    "matmul_all_reduce",
    "matmul_all_reduce_norm",
    "matmul_reduce_scatter",
    "matmul_reduce_scatter_norm",
    "register",
    "select",
    "testing",
]
