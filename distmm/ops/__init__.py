"""The operations. Each has its signature, its checks, its results and its gradient here."""
