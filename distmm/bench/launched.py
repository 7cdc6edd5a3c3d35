"""`matmul_reduce_scatter` on the ranks that the launcher started, against the usual ways."""

import atexit
import sys
import time
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

import distmm
from distmm.bench.accuracy import require_agreement
from distmm.bench.shapes import Shape
from distmm.bench.timing import Case, Contender, Row, Setup, gpu_clock, interleave
from distmm.comm.channel import MpiChannel
from distmm.comm.group import communicator
from distmm.comm.topology import node_of
from distmm.jit import driver
from distmm.splits import round_up

CPU_SHAPES = [Shape(2048, 2048, 512), Shape(1024, 1024, 1024), Shape(1024, 768, 1536)]
CPU_SHAPES += [Shape(m, 2048, 2048) for m in (64, 8)]


def cases(setup: Setup) -> list[Case]:
    # The baselines need equal shards.
    even = (shape._replace(m=round_up(shape.m, setup.group.size)) for shape in setup.shapes)
    return [partial(_measure, setup, shape) for shape in dict.fromkeys(even)]


def _measure(setup: Setup, shape: Shape) -> Row:
    group = setup.group
    on_gpu = group.device.type == "cuda"
    a, b = shape.operands(group.device, torch.bfloat16 if on_gpu else torch.float32)
    contenders = {"distmm": partial(distmm.matmul_reduce_scatter, a, b, group)}
    contenders |= _baselines(group, a, b)
    before = _bytes_between_nodes(group)
    ours, *others = (contender() for contender in contenders.values())
    group.synchronize()
    crossed = _bytes_between_nodes(group) - before
    traffic = {"MB between nodes": crossed / 1e6} if crossed else {}
    for name, theirs in zip(list(contenders)[1:], others, strict=True):
        # Some baselines round after each rank's addition.
        what = f"matmul_reduce_scatter at {shape}, or {name},"
        require_agreement(ours, theirs, what, roundings=group.size)
    if on_gpu and _share_a_gpu(group):
        table = "ranks that take turns on a GPU: checked, not timed"
        return Row(table, f"{shape} agrees with {', '.join(list(contenders)[1:])}", {}, traffic)
    times = interleave(contenders, setup.rounds, partial(_slowest_rank, group))
    (_, own), *rivals = times.items()
    ratios = {f"speed-up over {name}": rival.median / own.median for name, rival in rivals}
    table = f"matmul_reduce_scatter on {group.size} ranks ({group.device.type})"
    return Row(table, str(shape), times, {**ratios, **traffic}, "all")


def _bytes_between_nodes(group: distmm.Group) -> int:
    """What distmm has sent so far, from all ranks."""
    comm = communicator(group)
    near = node_of(comm.nodes, group.rank)
    own = sum(sent for rank, sent in enumerate(comm.network.bytes_sent) if rank not in near)
    return int(sum(comm.channel.exchange(own, "the benchmark")))


def _baselines(group: distmm.Group, a: Tensor, b: Tensor) -> dict[str, "partial[Tensor]"]:
    if not a.is_cuda and isinstance(communicator(group).channel, MpiChannel):
        return {"mm + MPI": partial(_mm_and_mpi, a, b)}
    _start_process_group(group)
    if not a.is_cuda:
        return {"mm + gloo": partial(_mm_and_collective, a, b)}
    baselines = {"cuBLAS + NCCL": partial(_mm_and_collective, a, b)}
    if communicator(group).unlinked is None and group.size > 1:
        import torch.distributed._symmetric_memory  # registers the operation

        name = dist.group.WORLD.group_name  # type: ignore[union-attr]
        fused = torch.ops.symm_mem.fused_matmul_reduce_scatter
        baselines["PyTorch's fused"] = partial(fused, a, b, "sum", 0, name)
    return baselines


def _mm_and_mpi(a: Tensor, b: Tensor) -> Tensor:
    world = sys.modules["mpi4py.MPI"].COMM_WORLD
    out = a.new_empty(len(a) // world.size, b.shape[1])
    world.Reduce_scatter_block((a @ b).numpy(), out.numpy())
    return out


def _mm_and_collective(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(len(a) // dist.get_world_size(), b.shape[1])
    # torch 2.13 renames it.
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(out, a @ b)
    return out


def _start_process_group(group: distmm.Group) -> None:
    if dist.is_initialized():
        return
    store = dist.PrefixStore("baseline", communicator(group).network.store())
    backend = "nccl" if group.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size)
    atexit.register(dist.destroy_process_group)


@cache
def _share_a_gpu(group: distmm.Group) -> bool:
    uuid = driver.gpu(group.device.index).uuid
    return len(set(communicator(group).channel.exchange(uuid, "the benchmark"))) < group.size


def _slowest_rank(group: distmm.Group, contender: Contender) -> float:
    channel = communicator(group).channel
    channel.exchange(None, "the benchmark")
    if group.device.type == "cuda":
        # The GPUs start together at a collective, which is queued behind the cache's flush.
        elapsed = gpu_clock(1000, partial(dist.all_reduce, torch.zeros(1).cuda()))(contender)
    else:
        start = time.perf_counter()
        contender()
        elapsed = (time.perf_counter() - start) * 1e6
    return float(max(channel.exchange(elapsed, "the benchmark")))
