"""The Hopper kernels: one matmul, with the local-store or the reduce-scatter writer."""
