"""What all operations share: their description, their checks, and the one loop that runs them."""
