"""The built-in kernels. Importing this package registers them."""

from distmm.kernels import arch, fallback

__all__ = ["arch", "fallback"]
