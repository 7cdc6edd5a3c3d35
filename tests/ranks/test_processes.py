"""What only separate processes can show: communicators, fallbacks and clean-up."""

import errno
import gc
import os
import stat
import threading
import warnings
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cuda.bindings import driver as cu
from support.launching import UNDER_TORCHRUN
from support.machine import DEVICE
from support.worlds import World
from torch.distributed.device_mesh import init_device_mesh

import distmm
from distmm.comm.group import communicator
from distmm.comm.memory import DeviceMemory, HostMemory
from distmm.kernels.fallback.cpu import CpuReduceScatter

MEMORY = DeviceMemory if DEVICE == "cuda" else HostMemory


@pytest.fixture
def rank(world):
    return world.groups[0].rank


@pytest.fixture(scope="module")
def subgroup(world):
    """Makes the launcher's own kind of communicator for some ranks; None on the others."""
    rank = world.groups[0].rank
    if UNDER_TORCHRUN:
        dist.init_process_group("gloo")

        def make(ranks):
            made = dist.new_group(ranks)
            return made if rank in ranks else None

        yield make
        dist.destroy_process_group()
    else:
        from mpi4py import MPI

        yield lambda ranks: MPI.COMM_WORLD.Split(0 if rank in ranks else MPI.UNDEFINED) or None


def check(group, seed=0, **options):
    world = World([group])
    world.check(world.operands((70, 24), (24, 40), seed=seed), **options)


def transport(group):
    x = torch.ones(8, 8, dtype=torch.bfloat16, device=group.device)
    return distmm.explain(distmm.matmul_reduce_scatter, x, x, group)


def test_groups_that_share_ranks_each_work_alone(world, subgroup):
    everyone = list(range(world.size))
    comms = [subgroup(ranks) for ranks in (everyone[:2], everyone[-2:], everyone)]
    groups = [distmm.init(comm, device=DEVICE) for comm in comms if comm is not None]
    assert groups[-1].size == world.size and groups[0].size in (2, world.size)
    for seed in range(3):
        for group in groups:
            check(group, seed)
    for group in groups:
        group.close()


@pytest.mark.skipif(not UNDER_TORCHRUN, reason="meshes need torch.distributed")
def test_a_mesh(world, subgroup):
    with distmm.init(init_device_mesh("cpu", (world.size,))) as group:
        assert group.device.type == "cpu"
        check(group)
    with pytest.raises(ValueError, match="2 dimensions"):
        distmm.init(init_device_mesh("cpu", (world.size, 1)))


def test_settings_must_agree(rank):
    with pytest.raises(distmm.MismatchError, match="differ in batch_invariant"):
        distmm.init(device=DEVICE, batch_invariant=rank == 1)


def test_registries_must_agree(rank, registry):
    if rank == 1:
        distmm.register("matmul_reduce_scatter")(type("Lonely", (), {}))
    with pytest.raises(distmm.MismatchError, match="Lonely"):
        distmm.init(device=DEVICE)


def fail(*arguments):
    raise OSError(errno.ENOSPC, "no room for this")


def test_all_fall_back_when_one_rank_cannot_open_a_peer(rank, monkeypatch):
    if rank == 1:
        monkeypatch.setattr(MEMORY, "open", fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        group = distmm.init(device=DEVICE)
    with group:
        assert ["no room for this" in str(w.message) for w in caught] == [True] * (rank == 0)
        choice = transport(group)
        assert choice.fallback and choice.transport in ("gloo", "nccl")
        assert "rank 1 could not open" in str(choice)
        for dim in (0, 1):
            check(group, scatter_dim=dim, counts=group.counts((70, 40)[dim])[::-1])
        with pytest.raises(distmm.MismatchError, match="differ in op"):
            check(group, op="avg" if rank else "sum")
    with distmm.init(device=DEVICE, strict=True) as group, pytest.raises(distmm.FallbackError):
        check(group)


@pytest.mark.parametrize("strict", [False, True])
def test_a_failed_growth_costs_only_its_own_call(rank, monkeypatch, strict):
    with distmm.init(device=DEVICE, strict=strict) as group:
        world, sent = World([group]), communicator(group).network.bytes_sent
        large = world.operands((4096, 8), (8, 512))
        check(group)
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if rank == 1:
                patch.setattr(MEMORY, "allocate", fail)
            with pytest.raises(distmm.FallbackError) if strict else nullcontext():
                world.check(large)
        told = ["rank 1 could not allocate" in str(w.message) for w in caught]
        assert told == [True] * (rank == 0 and not strict)
        by_network = sum(sent)
        assert (by_network > 0) != strict and not transport(group).fallback
        choice = partial(distmm.explain, distmm.matmul_reduce_scatter, *large[rank], group)
        assert choice().fallback and "rank 1 could not allocate" in str(choice())
        check(group, seed=1)
        world.check(large)
        assert sum(sent) == by_network and not choice().fallback


def test_a_growth_leaves_no_spare_room_where_there_is_none(monkeypatch, force):
    force(packets=False)  # so that both calls take the same buffers
    with distmm.init(device=DEVICE, strict=True) as group:
        world, allocate = World([group]), MEMORY.allocate
        world.check(world.operands((4096, 8), (8, 1024)))
        most = group.workspace_bytes * 1.4
        monkeypatch.setattr(MEMORY, "allocate", lambda m, n: allocate(m, n) if n < most else fail())
        world.check(world.operands((4096 + 1024, 8), (8, 1024)))
        assert most / 1.4 < group.workspace_bytes < most


def test_rounds_of_init_and_close_leak_nothing(world):
    def held():
        maps = Path("/proc/self/maps").read_text().count(" /dev/shm/")
        return len(os.listdir("/proc/self/fd")), maps, threading.active_count()

    def is_mapped(address):
        return not cu.cuMemGetAddressRange(address)[0]

    def rounds(count):
        for _ in range(count):
            with distmm.init(device=DEVICE) as group:
                check(group)
                fabric = communicator(group).link.fabric
                addresses = [*fabric.controls, *fabric.workspace.views] if DEVICE == "cuda" else []
                assert all(map(is_mapped, addresses))
            assert not any(map(is_mapped, addresses))

    rounds(2)
    gc.collect()
    before = held()
    rounds(50 if DEVICE == "cpu" or world.size == 2 else 3)
    gc.collect()
    assert held() == before


def test_shared_memory_is_private_and_has_no_name():
    memory = HostMemory()
    own = memory.allocate(memory.granule)
    status = os.fstat(own.file.fileno())
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    with pytest.raises(OSError, match="not the buffer"):
        memory.open(f"{os.getpid()} 1 {status.st_ino}", memory.granule)
    memory.free(own)


def test_a_workspace_that_one_rank_captured_is_kept_by_all(rank):
    with distmm.init(device=DEVICE) as group:
        check(group)
        first = group.workspace_bytes
        communicator(group).link.fabric.workspace.captured = rank == 0
        world = World([group])
        world.check(world.operands((4096, 8), (8, 256)))
        assert group.workspace_bytes == first + communicator(group).link.fabric.workspace.nbytes


def test_a_retry_in_the_middle_of_a_call_in_shards_is_a_mismatch(rank, monkeypatch):
    with distmm.init(device="cpu", max_workspace_bytes=16 << 10) as group:
        world, calls, run = World([group]), [], CpuReduceScatter.__call__

        def fail_second(*arguments):
            calls.append(None)
            if rank == 1 and len(calls) == 2:
                raise MemoryError
            run(*arguments)

        monkeypatch.setattr(CpuReduceScatter, "__call__", fail_second)
        operands = world.operands((128, 8), (8, 256))
        with pytest.raises(distmm.MismatchError, match="differ in at"):
            with suppress(MemoryError):
                world.check(operands)
            world.check(operands)


def test_a_call_repeats_outside_inference_mode_and_in_a_new_workspace():
    with distmm.init(device="cpu") as group:
        with torch.inference_mode():
            check(group)
        check(group, seed=1)
        old = list(communicator(group).link.fabric.workspace.views)
        world = World([group])
        world.check(world.operands((4096, 8), (8, 256)))
        assert all(view.closed for view in old)
        for seed in (2, 3):
            check(group, seed)
        fabric = communicator(group).link.fabric
        views = [*fabric.workspace.views, *fabric.controls]
    assert all(view.closed for view in views)
