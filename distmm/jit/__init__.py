"""Compiles, caches and launches CUDA kernels. Knows nothing of the operations."""
