"""The benchmarks behind `distmm bench`. docs/performance.md gives their method."""
