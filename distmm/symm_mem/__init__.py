"""Stand-ins for `torch.ops.symm_mem.fused_*`, with their signatures. See docs/adoption.md.

They use the newest open `Group` on the named process group, and make one if there is none.
"""

from distmm.symm_mem.operators import install, uninstall
from distmm.symm_mem.scaled import (
    fused_all_gather_scaled_matmul,
    fused_scaled_matmul_reduce_scatter,
)
from distmm.symm_mem.unscaled import fused_all_gather_matmul, fused_matmul_reduce_scatter

__all__ = [
    "fused_all_gather_matmul",
    "fused_all_gather_scaled_matmul",
    "fused_matmul_reduce_scatter",
    "fused_scaled_matmul_reduce_scatter",
    "install",
    "uninstall",
]
