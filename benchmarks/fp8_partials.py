"""The error and the speed of examples/fp8_partials, beside the built-in writer's.

The speed needs one Hopper GPU. Without any, torch makes the writers' roundings to give the error.

pip install examples/fp8_partials && python benchmarks/fp8_partials.py
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch
from distmm_fp8_partials import BLOCK, WRITER, as_sent
from torch import Tensor

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.slow_link import DTYPE, RANKS, ROWS_EACH, SIDE, LoneRank
from distmm.bench.timing import Contender, Setup, gpu_clock, interleave
from distmm.kernels.call import ROWS
from distmm.kernels.slots import CELL_ROWS, SlotLayout

WRITERS = {"built-in": None, "FP8": WRITER}
DEPTHS = (1024, 4096, 8192, 16384, 32768)
ROUNDS = 15


def sums_on_gpu(operands: list[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    with ExitStack() as stack:
        groups = distmm.testing.split_gpu(len(operands))
        for group in groups:
            stack.enter_context(group)
        for writer in WRITERS.values():
            torch.cuda.synchronize()
            shards = []
            for group, (a, b) in zip(groups, operands, strict=True):
                with torch.cuda.stream(group.stream):
                    shards.append(distmm.matmul_reduce_scatter(a, b, group, writer=writer))
            torch.cuda.synchronize()
            yield torch.cat(shards)


def sums_by_torch(operands: list[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    """With the same roundings as the writers make."""
    partials = [a.float() @ b.float() for a, b in operands]
    for sent in (lambda x: x.to(DTYPE).float(), as_sent):
        yield torch.stack([*map(sent, partials)]).sum(0).to(DTYPE)


def errors(ranks: int, uneven_rows: bool, device: torch.device) -> Iterator[str]:
    """Of a sum of normal operands, against float64: in all, and in the worst row."""
    operands = [Shape(1024, 4096, 256).operands(device, DTYPE) for _ in range(ranks)]
    if uneven_rows:
        sizes = torch.logspace(-3, 3, 1024)[torch.randperm(1024), None].to(device)
        operands = [((a * sizes).to(DTYPE), b) for a, b in operands]
    exact = torch.stack([a.double() @ b.double() for a, b in operands]).sum(0)
    for total in (sums_on_gpu if device.type == "cuda" else sums_by_torch)(operands):
        wrong, sizes = (x.square().sum(1) for x in (total - exact, exact))
        yield f"{(wrong.sum() / sizes.sum()).sqrt():.2%} ({(wrong / sizes).max().sqrt():.2%})"


def contenders(a: Tensor, b: Tensor, group: distmm.Group) -> dict[str, Contender]:
    call = partial(distmm.matmul_reduce_scatter, a, b, group, out=a.new_empty(ROWS_EACH, SIDE))
    return {name: partial(call, writer=writer) for name, writer in WRITERS.items()}


def medians(each: dict[str, Contender]) -> list[float]:
    return [time.median for time in interleave(each, ROUNDS, gpu_clock()).values()]


def check_sent(rig: LoneRank, product: Tensor) -> None:
    """Decodes what the rig's first call has left in each peer's slot for rank 0."""
    layout = SlotLayout.of((1, SIDE, SIDE), ROWS, [ROWS_EACH] * RANKS, 1, CELL_ROWS)
    for peer, expected in list(enumerate(product.split(ROWS_EACH)))[1:]:
        slot = rig.buffer(peer, 1).view(torch.uint8)[: layout.slot_bytes].to(product.device)
        values, exponents = slot[: expected.numel()], slot[expected.numel() :]
        panels = values.view(torch.float8_e4m3fn).float().view(-1, ROWS_EACH, BLOCK)
        scales = (exponents.int() << 23).view(torch.float32).view(-1, SIDE // BLOCK, CELL_ROWS).mT
        sent = panels.transpose(0, 1) * scales.reshape(ROWS_EACH, -1, 1)
        require_close(sent.flatten(1), expected, f"what was sent to rank {peer}")


def require_close(found: Tensor, partial_sum: Tensor, what: str) -> None:
    """Sums that differ in their last bits may round to neighbouring FP8 values, but seldom do."""
    if not (found.float() != as_sent(partial_sum)).float().mean() < 0.01:
        raise SystemExit(f"{what} is wrong; it is not timed")


def over_pcie(setup: Setup) -> Iterator[list[float]]:
    """Rank 0 of 8 on the whole GPU. Its peers' slots are in the host's memory, and send zeros."""
    rig = LoneRank(setup, SlotLayout.of((1, SIDE, SIDE), ROWS, [ROWS_EACH] * RANKS, 2).need)
    with rig.group() as group:
        for k in DEPTHS:
            a, b = Shape(SIDE, SIDE, k).operands(group.device, DTYPE)
            if k == DEPTHS[0]:  # each writer has one side of the double buffer to itself
                call = partial(distmm.matmul_reduce_scatter, a, b, group)
                narrow, wide, product = call(writer=WRITER), call(), a.double() @ b.double()
                group.synchronize()
                check_sent(rig, product)
                require_close(narrow, product[:ROWS_EACH], "the FP8 writer's sum")
                require_agreement(wide, product[:ROWS_EACH], "the built-in writer's sum")
            alone = partial(torch.mm, a, b, out=a.new_empty(SIDE, SIDE))
            yield medians(contenders(a, b, group) | {"cuBLAS": alone})


def over_a_free_link() -> Iterator[list[float]]:
    with distmm.testing.mirror(RANKS) as group:
        for k in DEPTHS:
            yield medians(contenders(*Shape(SIDE, SIDE, k).operands(group.device, DTYPE), group))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("error", "speed"))
    only = parser.parse_args().only
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name() if gpu else "No GPU", "with torch", torch.__version__)
    if only != "speed":
        print("ranks | rows | RMS error (in the worst row): built-in | FP8")
        for ranks, uneven in ((2, False), (8, False), (8, True)):
            print(ranks, "uneven" if uneven else "alike", *errors(ranks, uneven, device), sep=" | ")
    if only != "error":
        if not gpu:
            raise SystemExit("the speed needs a GPU")
        with distmm.init(device="cuda") as group:
            slow = list(over_pcie(Setup(group, (), ROUNDS)))
        print("K | cuBLAS, µs | PCIe: built-in | FP8 | gain | free link: built-in | FP8 | gain")
        for k, (*pcie, alone), free in zip(DEPTHS, slow, over_a_free_link(), strict=True):
            pairs = (f"{x:.0f} | {y:.0f} | {x / y:.2f}" for x, y in (pcie, free))
            print(k, f"{alone:.0f}", *pairs, sep=" | ")


if __name__ == "__main__":
    main()
