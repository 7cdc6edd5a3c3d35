"""A whole mixture-of-experts layer: the host's side of csrc/experts, and what goes around it."""
