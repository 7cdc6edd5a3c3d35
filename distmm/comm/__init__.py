"""Ranks, the memory that they share, and their faults."""
