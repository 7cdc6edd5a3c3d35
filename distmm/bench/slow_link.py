"""How much of a slow link the fused kernel hides. Slots in pinned host memory put PCIe there."""

from ctypes import sizeof
from functools import cache, partial

import torch

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Contender, Row, Setup, gpu_clock, interleave, on_streams
from distmm.group.control import Header
from distmm.group.device_link import DeviceLink
from distmm.group.group import Settings
from distmm.group.memory import DeviceMemory
from distmm.jit import driver
from distmm.kernels.call import ROWS
from distmm.kernels.slots import CELL_BYTES, SlotLayout
from distmm.splits import round_up
from distmm.testing.fabric import Pool
from distmm.testing.partitions import partitions
from distmm.testing.split import in_process_group

Tensor = torch.Tensor

SIDE = 8192  # M and N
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
    alone = [partial(_one_of_eight, setup, share) for share in (0.25, 0.5, 0.8, 2.0)]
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


def _one_of_eight(setup: Setup, share: float) -> Row:
    """Rank 0 on the whole GPU. Its peers don't run: what it awaits of them is put there first."""
    ranks, rows, device = 8, SIDE // 8, setup.group.device
    gpu = driver.gpu(device.index)
    shape = Shape(SIDE, SIDE, round_up(int(_k_of_equal_times(device) / share), 64))
    near, far = TensorMemory(gpu, pinned=False), TensorMemory(gpu, pinned=True)
    pool = Pool(near, [near] + [far] * (ranks - 1), None)
    fabric = pool.fabrics[0]
    # The header that rank 0 posts to peer p lands in its own block, in the place of p's answer.
    fabric.controls = [pool.controls[0] + peer * sizeof(Header) for peer in range(ranks)]
    link = DeviceLink(fabric, _TIMEOUT, gpu, gpu.sm_count)
    workspace = link.reserve("", SlotLayout.of((1, SIDE, SIDE), ROWS, [rows] * ranks, 2).need)
    flag_bytes, half_bytes = workspace.capacity

    def slots(memory: Tensor, half: int) -> Tensor:
        elements = memory[flag_bytes + half * half_bytes :].view(DTYPE)
        panels = elements[: SIDE * SIDE].view(ranks, SIDE // _CELL_COLS, rows, _CELL_COLS)
        return panels.transpose(1, 2)

    own = near.tensors[workspace.views[0]]
    own[:flag_bytes].view(torch.int64).view(-1, ranks)[:, 1:] = 2**62
    incoming = torch.randn(ranks - 1, rows, SIDE, dtype=DTYPE, device=device) * shape.k**0.5
    for half in range(2):
        slots(own, half)[1:] = incoming.unflatten(-1, (-1, _CELL_COLS))

    a, b = shape.operands(device, DTYPE)
    product = a @ b
    result = torch.empty_like(product[:rows])
    landed = torch.empty(SIDE - rows, SIDE, dtype=DTYPE, pin_memory=True)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with in_process_group(pool, link, Settings(), stream) as group, torch.cuda.stream(stream):
        contenders: dict[str, Contender] = {
            "distmm": lambda: distmm.matmul_reduce_scatter(a, b, group, out=result),
            "cuBLAS": lambda: torch.mm(a, b, out=product),
            "transfer": lambda: landed.copy_(product[rows:], non_blocking=True),
        }
        contenders["distmm"]()
        group.synchronize()
        total = product[:rows].float() + incoming.sum(0, dtype=torch.float32)
        require_agreement(result, total, "the sum")
        for peer in range(1, ranks):
            sent = slots(far.tensors[workspace.views[peer]], 1)[0].to(device).flatten(1)
            require_agreement(sent, product.split(rows)[peer], f"what was sent to rank {peer}")
        times = interleave(contenders, setup.rounds, gpu_clock())
    ours, matmul, wire = (time.median for time in times.values())
    ratios = {
        "wire over matmul": wire / matmul,
        "hidden": (matmul + wire - ours) / min(matmul, wire),
        "time over the longer": ours / max(matmul, wire),
    }
    return Row("one rank of 8, sending over PCIe", str(shape), times, ratios)


def _keep_own_slot(group: distmm.Group, address: int) -> None:
    """Move the slot that one of two ranks fills for itself to the GPU, where it would really be."""
    (plan,) = group._team.plans.values()
    exchange = plan.kernel._binding.exchange
    slots = [exchange.slots, exchange.slots + exchange.slot_bytes]
    slots[group.rank] = exchange.pieces[group.rank].slot = address
    exchange.slots, exchange.slot_bytes = slots[0], slots[1] - slots[0]
    plan.kernel._describe_slots()


def _two_live(setup: Setup, k: int) -> Row:
    """The flags, and the slots that the ranks fill for each other, are on the host."""
    shape, rows, device = Shape(SIDE, SIDE, k), SIDE // 2, setup.group.device
    gpu = driver.gpu(device.index)
    sm_count, streams = partitions(gpu, 2)
    near = TensorMemory(gpu, pinned=False)
    pool = Pool(near, [TensorMemory(gpu, pinned=True)] * 2, None)
    first, second = groups = [
        in_process_group(pool, DeviceLink(fabric, _TIMEOUT, gpu, sm_count), Settings(), stream)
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
