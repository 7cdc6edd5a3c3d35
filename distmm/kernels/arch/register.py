"""Gives an architecture every operation."""

from distmm.kernels.architecture import Architecture
from distmm.kernels.gather import FusedAllGather
from distmm.kernels.scatter import FusedReduction
from distmm.kernels.store import FusedMatmul
from distmm.registry import KernelClass, register_builtin

_OPERATIONS = {
    "matmul": ("Matmul", FusedMatmul),
    "matmul_reduce_scatter": ("ReduceScatter", FusedReduction),
    "matmul_reduce_scatter_norm": ("ReduceScatterNorm", FusedReduction),
    "matmul_all_reduce": ("AllReduce", FusedReduction),
    "matmul_all_reduce_norm": ("AllReduceNorm", FusedReduction),
    "all_gather_matmul": ("AllGather", FusedAllGather),
}


def register_architecture(architecture: Architecture) -> dict[str, KernelClass]:
    """Returns its kernel classes, by operation."""
    kernels: dict[str, KernelClass] = {}
    for operation, (title, base) in _OPERATIONS.items():
        members = {"architecture": architecture, "__module__": type(architecture).__module__}
        register = register_builtin(operation, type="gpu", api="cuda", arch=architecture.arch)
        kernels[operation] = register(type(architecture.name + title, (base,), members))
    return kernels
