"""Matmul across GPUs, with the transfer hidden behind the arithmetic.

The names here and in `distmm.nn`, `distmm.symm_mem`, `distmm.transformers` and `distmm.testing` are
the public interface; all other modules are private.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from distmm import testing
from distmm.comm.group import Group
from distmm.comm.start import init
from distmm.core.prepare import explain
from distmm.core.recording import record
from distmm.core.writer import Writer
from distmm.errors import (
    DistmmError,
    FallbackError,
    MismatchError,
    PeerTimeoutError,
    RegistrationError,
)
from distmm.kernels.call import (
    AllGatherCall,
    AllReduceCall,
    GroupedCall,
    MatmulCall,
    ReduceScatterCall,
)
from distmm.kernels.select import Explanation
from distmm.ops.all_gather import all_gather_matmul
from distmm.ops.all_reduce import matmul_all_reduce, matmul_all_reduce_norm
from distmm.ops.grouped import grouped_matmul
from distmm.ops.matmul import matmul
from distmm.ops.moe import moe, moe_all_reduce
from distmm.ops.quantize import quantize
from distmm.ops.reduce_scatter import matmul_reduce_scatter, matmul_reduce_scatter_norm
from distmm.registry import Device, register, select

if TYPE_CHECKING:
    from distmm import nn as nn
    from distmm import symm_mem as symm_mem
    from distmm import transformers as transformers

__version__ = "0.1.0"

__all__ = [
    "AllGatherCall",
    "AllReduceCall",
    "Device",
    "DistmmError",
    "Explanation",
    "FallbackError",
    "Group",
    "GroupedCall",
    "MatmulCall",
    "MismatchError",
    "PeerTimeoutError",
    "ReduceScatterCall",
    "RegistrationError",
    "Writer",
    "all_gather_matmul",
    "explain",
    "grouped_matmul",
    "init",
    "matmul",
    "matmul_all_reduce",
    "matmul_all_reduce_norm",
    "matmul_reduce_scatter",
    "matmul_reduce_scatter_norm",
    "moe",
    "moe_all_reduce",
    "quantize",
    "record",
    "register",
    "select",
    "testing",
]


def __getattr__(name: str) -> ModuleType:
    """These load on first use, since they import much of torch that it leaves unloaded."""
    if name in ("nn", "symm_mem", "transformers"):
        return importlib.import_module(f"distmm.{name}")
    raise AttributeError(f"module 'distmm' has no attribute {name!r}")
