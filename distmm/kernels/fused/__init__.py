"""The one matmul kernel with each of its writers, for any architecture that has a mainloop."""
