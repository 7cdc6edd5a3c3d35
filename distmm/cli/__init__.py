"""The `distmm` command."""
