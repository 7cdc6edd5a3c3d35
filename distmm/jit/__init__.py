"""Compiles, caches and launches CUDA kernels. Knows neither torch nor the operations."""
