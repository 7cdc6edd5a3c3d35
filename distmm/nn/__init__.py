"""Styles for `torch.distributed.tensor.parallel`, most as stand-ins. See docs/training.md."""

from distmm.nn.gated import GatedMLPParallel
from distmm.nn.styles import ColwiseParallel, PrepareModuleInput, RowwiseParallel

__all__ = ["ColwiseParallel", "GatedMLPParallel", "PrepareModuleInput", "RowwiseParallel"]
