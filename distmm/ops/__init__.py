"""The operations, one a file. Each checks its arguments, selects a kernel and runs it."""
