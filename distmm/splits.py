"""How a length is shared out between ranks."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return a + -a % multiple


def chunk_counts(length: int, ranks: int) -> tuple[int, ...]:
    """The sizes that `torch.chunk` gives, with empty shards at the end."""
    size = ceil_div(length, ranks)
    return tuple([max(0, min(size, length - rank * size)) for rank in range(ranks)])
