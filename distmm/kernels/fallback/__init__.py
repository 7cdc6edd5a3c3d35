"""The kernels for every call that the fused ones decline."""

from distmm.kernels.fallback import composed, cpu, cublas, experts, multinode

__all__ = ["composed", "cpu", "cublas", "experts", "multinode"]
