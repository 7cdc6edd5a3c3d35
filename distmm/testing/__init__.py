"""Tools for testing programs that use distmm."""

from distmm.testing.split import SplitGroup, split_gpu

__all__ = ["SplitGroup", "split_gpu"]
