"""Makes each operation known to torch: as an operator, to autograd, autocast and the profiler."""
