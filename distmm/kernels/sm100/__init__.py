"""The fused kernels on Blackwell."""
