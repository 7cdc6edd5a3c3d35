"""Finds the other ranks: from what the caller passes, or from the launcher's environment."""

import os
import sys
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distmm.errors import DistmmError, PeerTimeoutError
from distmm.group.channel import Channel, LoneChannel, MpiChannel, StoreChannel

# Open MPI, MPICH and its relatives, srun.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def connect(comm: Any, timeout: float) -> Channel:
    if comm is None:
        return _detect(timeout)
    if isinstance(comm, DeviceMesh):
        if comm.ndim != 1:
            raise ValueError(f'comm is a mesh of {comm.ndim} dimensions; pass one, as mesh["tp"]')
        comm = comm.get_group()
    if isinstance(comm, dist.ProcessGroup):
        return StoreChannel(comm.get_group_store(), comm.rank(), comm.size(), timeout)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and isinstance(comm, mpi.Comm):
        if comm == mpi.COMM_NULL or comm.Is_inter():
            raise ValueError("comm must be an intracommunicator that this rank belongs to")
        return MpiChannel(comm, timeout)
    if type(comm) is int and comm == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("comm is a process group that this rank doesn't belong to")
    raise TypeError(
        "comm must be an mpi4py communicator, a torch process group, a 1-D DeviceMesh or None, "
        f"not {type(comm).__name__}"
    )


def local_rank() -> int | None:
    """This process's place among the job's processes on its node, if the launcher says."""
    return _first_number(_LOCAL_RANKS)


def _first_number(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def _detect(timeout: float) -> Channel:
    if dist.is_initialized():
        return connect(dist.group.WORLD, timeout)
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return StoreChannel(*_torchrun_store(timeout), timeout)
    size = _first_number(_MPI_SIZES)
    if size == 1 or (size is None and "PMIX_RANK" not in os.environ):
        return LoneChannel(timeout)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistmmError(
            f"this process was started by mpirun or srun, but mpi4py didn't load ({error}). "
            "Install distmm's mpi extra."
        ) from error
    if size is not None and MPI.COMM_WORLD.Get_size() != size:
        raise DistmmError(
            f"the launcher started {size} ranks, but MPI sees {MPI.COMM_WORLD.Get_size()}: mpi4py "
            f"loaded {MPI.get_vendor()[0]}. Use that MPI's own mpirun, or point MPI4PY_LIBMPI at "
            "the launcher's library."
        )
    return MpiChannel(MPI.COMM_WORLD, timeout)


@cache  # rank 0 may host the store, which must then outlive each group
def _torchrun_store(timeout: float) -> tuple[dist.Store, int, int]:
    """Joins the job's store without making a process group, which is the caller's to make."""
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    except dist.DistError as error:
        raise PeerTimeoutError(f"the ranks didn't all reach the job's store: {error}") from error
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"restart {restart}", store), rank, size
