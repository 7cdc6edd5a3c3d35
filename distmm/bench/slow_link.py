"""How much of a slow link the fused kernel hides. Slots in pinned host memory put PCIe there."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import sizeof
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Contender, Row, Setup, gpu_clock, interleave, on_streams
from distmm.comm.communicator import Settings
from distmm.comm.control import Header
from distmm.comm.device_link import DeviceLink
from distmm.comm.group import communicator
from distmm.comm.memory import DeviceMemory
from distmm.comm.workspace import Need
from distmm.jit import driver
from distmm.kernels.call import ROWS
from distmm.kernels.chunks import gather_need
from distmm.kernels.slots import CELL_BYTES, SlotLayout
from distmm.splits import round_up
from distmm.testing.fabric import Pool
from distmm.testing.partitions import partitions
from distmm.testing.split import SplitGroup

SIDE = 8192  # of the matrix that is sent
RANKS = 8
ROWS_EACH = SIDE // RANKS
DTYPE = torch.bfloat16
_CELL_COLS = CELL_BYTES // DTYPE.itemsize
_TIMEOUT = 20.0


class TensorMemory(DeviceMemory):
    """Torch's memory, on the GPU or pinned on the host, so that a rig can read and fill it."""

    def __init__(self, gpu: driver.Gpu, pinned: bool) -> None:
        super().__init__(gpu)
        self._place = torch.device("cpu") if pinned else torch.device("cuda", gpu.index)
        self._pinned = pinned
        self.tensors: dict[int, Tensor] = {}

    def allocate(self, nbytes: int) -> int:
        size = round_up(nbytes, self.granule)
        tensor = torch.zeros(size, dtype=torch.uint8, device=self._place, pin_memory=self._pinned)
        torch.cuda.synchronize()
        self.tensors[tensor.data_ptr()] = tensor
        return tensor.data_ptr()

    def free(self, own: int) -> None:
        del self.tensors[own]


def cases(setup: Setup) -> list[Case]:
    shares = (0.25, 0.5, 0.8, 2.0)
    alone = [partial(way, setup, x) for way in (_scatter_alone, _gather_alone) for x in shares]
    return [*alone, *(partial(_two_live, setup, k) for k in (4096, 16384))]


@cache
def _k_of_equal_times(device: torch.device) -> float:
    """The K at which the matmul takes as long as sending 7/8 of its result."""
    probe = Shape(SIDE, SIDE, 16384)
    a, b = probe.operands(device, DTYPE)
    sent = a.new_empty(SIDE * 7 // 8, SIDE)
    landed = torch.empty(sent.shape, dtype=DTYPE, pin_memory=True)
    contenders = {"matmul": lambda: a @ b, "wire": lambda: landed.copy_(sent, non_blocking=True)}
    times = interleave(contenders, 3, gpu_clock())
    return probe.k * times["wire"].median / times["matmul"].median


class LoneRank:
    """Rank 0 of 8 on the whole GPU. What it awaits of its peers is put there beforehand."""

    def __init__(self, setup: Setup, need: Need) -> None:
        self._setup = setup
        gpu = driver.gpu(setup.group.device.index)
        near, far = TensorMemory(gpu, pinned=False), TensorMemory(gpu, pinned=True)
        self._pool = pool = Pool(near, [near] + [far] * (RANKS - 1), None)
        fabric = pool.fabrics[0]
        # The header that rank 0 posts to peer p lands in its own block, in the place of p's answer.
        fabric.controls = [pool.controls[0] + peer * sizeof(Header) for peer in range(RANKS)]
        self._link = DeviceLink(fabric, _TIMEOUT, gpu, gpu.sm_count)
        workspace = self._link.reserve("", need)
        self._capacity = workspace.capacity
        self._memories = [(near.tensors | far.tensors)[view] for view in workspace.views]
        flags = self._memories[0][: self._capacity.flag_bytes].view(torch.int64)
        flags.view(-1, RANKS)[:, 1:] = 2**62

    def buffer(self, rank: int, buffer: int) -> Tensor:
        """Its first SIDE x SIDE elements. The first call uses buffer 1."""
        start = self._capacity.flag_bytes + buffer * self._capacity.buffer_bytes
        return self._memories[rank][start:].view(DTYPE)[: SIDE * SIDE]

    @contextmanager
    def group(self) -> Iterator[SplitGroup]:
        """With its stream current."""
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        group = SplitGroup(self._pool, self._link, Settings(), stream)
        with group, torch.cuda.stream(stream):
            yield group

    def measure(self, shape: Shape, fused: Any, multiply: Contender, check: Contender) -> Row:
        """`fused` is an operation with all its arguments but the group."""
        sent = torch.empty(SIDE - ROWS_EACH, SIDE, dtype=DTYPE, device=self._setup.group.device)
        landed = torch.empty(sent.shape, dtype=DTYPE, pin_memory=True)
        with self.group() as group:
            contenders: dict[str, Contender] = {
                "distmm": partial(fused, group),
                "cuBLAS": multiply,
                "transfer": lambda: landed.copy_(sent, non_blocking=True),
            }
            fused(group)
            group.synchronize()
            check()
            times = interleave(contenders, self._setup.rounds, gpu_clock())
        ours, matmul, wire = (time.median for time in times.values())
        ratios = {
            "wire over matmul": wire / matmul,
            "hidden": (matmul + wire - ours) / min(matmul, wire),
            "time over the longer": ours / max(matmul, wire),
        }
        title = f"{fused.func.__name__}: one rank of 8, sending over PCIe"
        return Row(title, str(shape), times, ratios)


def _scatter_alone(setup: Setup, share: float) -> Row:
    device = setup.group.device
    shape = Shape(SIDE, SIDE, round_up(int(_k_of_equal_times(device) / share), 64))
    rig = LoneRank(setup, SlotLayout.of((1, SIDE, SIDE), ROWS, [ROWS_EACH] * RANKS, 2).need)

    def slots(rank: int, buffer: int) -> Tensor:
        return rig.buffer(rank, buffer).view(RANKS, -1, ROWS_EACH, _CELL_COLS).transpose(1, 2)

    incoming = torch.randn(RANKS - 1, ROWS_EACH, SIDE, dtype=DTYPE, device=device) * shape.k**0.5
    for buffer in range(2):
        slots(0, buffer)[1:] = incoming.unflatten(-1, (-1, _CELL_COLS))
    a, b = shape.operands(device, DTYPE)
    product = a @ b
    shards = product.split(ROWS_EACH)
    result = torch.empty_like(shards[0])

    def check() -> None:
        total = shards[0].float() + incoming.sum(0, dtype=torch.float32)
        require_agreement(result, total, "the sum")
        for peer in range(1, RANKS):
            sent = slots(peer, 1)[0].to(device).flatten(1)
            require_agreement(sent, shards[peer], f"what was sent to rank {peer}")

    fused = partial(distmm.matmul_reduce_scatter, a, b, out=result)
    return rig.measure(shape, fused, partial(torch.mm, a, b, out=product), check)


def _gather_alone(setup: Setup, share: float) -> Row:
    device = setup.group.device
    shape = Shape(SIDE, round_up(int(_k_of_equal_times(device) / share), 256), SIDE)
    rig = LoneRank(setup, gather_need(1, [ROWS_EACH * SIDE * DTYPE.itemsize] * RANKS))
    a, b = shape.operands(device, DTYPE)
    for buffer in range(2):
        rig.buffer(0, buffer).view_as(a)[ROWS_EACH:] = a[ROWS_EACH:]
    product, own = a @ b, a[:ROWS_EACH]
    result = torch.empty_like(product)

    def check() -> None:
        require_agreement(result, product, "the product")
        for peer in range(1, RANKS):
            sent = rig.buffer(peer, 1).view_as(a)[:ROWS_EACH].to(device)
            require_agreement(sent, own, f"what was sent to rank {peer}")

    fused = partial(distmm.all_gather_matmul, own, b, out=result)
    return rig.measure(shape, fused, partial(torch.mm, a, b, out=product), check)


def _keep_own_slot(group: distmm.Group, address: int) -> None:
    """Move the slot that one of two ranks fills for itself to the GPU, where it would really be."""
    (plan,) = set(communicator(group).plans.values())
    kernel = plan.launch.__self__.kernel.__self__
    exchange = kernel._binding.exchange
    slots = [exchange.slots, exchange.slots + exchange.slot_bytes]
    slots[group.rank] = exchange.shards[group.rank].slot = address
    exchange.slots, exchange.slot_bytes = slots[0], slots[1] - slots[0]
    kernel._describe_slots()


def _two_live(setup: Setup, k: int) -> Row:
    """The flags, and the slots that the ranks fill for each other, are on the host."""
    shape, rows, device = Shape(SIDE, SIDE, k), SIDE // 2, setup.group.device
    gpu = driver.gpu(device.index)
    sm_count, streams = partitions(gpu, 2)
    near = TensorMemory(gpu, pinned=False)
    pool = Pool(near, [TensorMemory(gpu, pinned=True)] * 2, None)
    first, second = groups = [
        SplitGroup(pool, DeviceLink(fabric, _TIMEOUT, gpu, sm_count), Settings(), stream)
        for fabric, stream in zip(pool.fabrics, streams, strict=True)
    ]
    operands = [shape.operands(device, DTYPE) for _ in groups]
    partials = torch.empty(2, 2, rows, SIDE, dtype=DTYPE, device=device)
    result, baseline = (torch.full_like(partials[0], torch.nan) for _ in range(2))
    staged = torch.empty(2, rows, SIDE, dtype=DTYPE, pin_memory=True)

    def fused(rank: int) -> None:
        distmm.matmul_reduce_scatter(*operands[rank], groups[rank], out=result[rank])

    def multiply_and_send(rank: int) -> None:
        torch.mm(*operands[rank], out=partials[rank].view(SIDE, SIDE))
        staged[1 - rank].copy_(partials[rank, 1 - rank], non_blocking=True)

    def fetch_and_add(rank: int) -> None:
        baseline[rank].copy_(staged[rank], non_blocking=True).add_(partials[rank, rank])

    contenders = {
        "distmm": partial(on_streams, streams, fused),
        "cuBLAS + copies + sum": partial(on_streams, streams, multiply_and_send, fetch_and_add),
    }
    with first, second:
        contenders["distmm"]()
        torch.cuda.synchronize()
        for group in groups:
            _keep_own_slot(group, near.allocate(group.workspace_bytes))
        result.fill_(torch.nan)
        for contender in contenders.values():
            contender()
            torch.cuda.synchronize()
        require_agreement(result, baseline, "the sum")
        times = interleave(contenders, setup.rounds, gpu_clock(600))
    ours, theirs = (time.median for time in times.values())
    return Row("two ranks, both ways over PCIe", str(shape), times, {"speed-up": theirs / ours})
