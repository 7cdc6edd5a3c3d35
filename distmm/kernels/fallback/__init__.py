"""The kernels for every call that the fused ones decline."""

from distmm.kernels.fallback import composed, cpu, cublas, experts, moe, moe_all_reduce, multinode

__all__ = ["composed", "cpu", "cublas", "experts", "moe", "moe_all_reduce", "multinode"]
