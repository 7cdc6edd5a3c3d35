"""Stand-ins for the styles of `torch.distributed.tensor.parallel`. See docs/training.md."""

from distmm.nn.styles import ColwiseParallel, PrepareModuleInput, RowwiseParallel

__all__ = ["ColwiseParallel", "PrepareModuleInput", "RowwiseParallel"]
