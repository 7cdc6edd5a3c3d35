"""A model of csrc/ptx/ that runs the kernels on a CPU, and the tests that use it."""
