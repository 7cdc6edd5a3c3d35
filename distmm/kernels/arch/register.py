"""Gives an architecture every operation."""

from distmm.kernels.architecture import Architecture
from distmm.kernels.experts.fused import FusedMoe
from distmm.kernels.gather import FusedAllGather
from distmm.kernels.grouped import FusedGrouped, FusedOuter
from distmm.kernels.scatter import FusedReduction
from distmm.kernels.store import FusedMatmul
from distmm.registry import KernelClass, register_builtin

_REDUCTIONS = ("reduce_scatter", "reduce_scatter_norm", "all_reduce", "all_reduce_norm")
_KERNELS: dict[str, KernelClass] = {"matmul": FusedMatmul, "all_gather_matmul": FusedAllGather}
_KERNELS |= {"grouped_matmul": FusedGrouped, "grouped_outer": FusedOuter, "moe": FusedMoe}
_KERNELS |= {f"matmul_{name}": FusedReduction for name in _REDUCTIONS}


def register_architecture(architecture: Architecture) -> None:
    """Its classes get names such as `HopperMatmul` and `HopperAllReduceNorm`."""
    members = {"architecture": architecture, "__module__": type(architecture).__module__}
    for operation, base in _KERNELS.items():
        title = operation.title().replace("Matmul_", "").replace("_Matmul", "").replace("_", "")
        register = register_builtin(operation, type="gpu", api="cuda", arch=architecture.arch)
        register(type(architecture.name + title, (base,), members))
