"""The fused kernels on Hopper."""
