"""What can be learnt of a call or done for it beforehand: `explain` and `Group.prepare`."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from distmm.comm import faults
from distmm.comm.communicator import keep
from distmm.comm.group import Group, communicator, dry
from distmm.comm.workspace import Need
from distmm.core import arrays, choice, plan, shapes
from distmm.jit import cache, driver, launch, streams
from distmm.jit.build import Build
from distmm.kernels import select
from distmm.kernels.call import ROWS, AllReduceCall, GroupCall, MatmulCall, changed
from distmm.kernels.spec import KernelSpec
from distmm.registry import REGISTRY, operation_of
from distmm.splits import chunk_counts

if TYPE_CHECKING:
    from distmm.core.operation import Given, Operation

# Up to here every M is surveyed. Beyond, the ends of each run of rows stand for it if they agree.
_DENSE_ROWS = 1024
_RUN_ROWS = 64
_COMPILE_THREADS = 8  # with 16, NVRTC took longer


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> select.Explanation:
    """Which kernel and transport `function(*args, **kwargs)` takes, and why others declined.

    Runs nothing of the call, and involves no other rank.
    """
    given = operation_of(function).bound(args, kwargs)
    operation = operation_of(function).resolve(given)
    given = _as_run(operation, given)
    return choice.of_call(operation.check(given).call(given.get("group")))


def _as_run(operation: "type[Operation]", given: "Given") -> "Given":
    """With tensors as autocast would leave them, and with no `out`."""
    tensors = arrays.as_tensors(operation.arrays, given | {"out": None})
    if isinstance(given[operation.lead], torch.Tensor):
        tensors = operation.autocast(tensors | {"out": given["out"]})
    return tensors | {"out": None}


class Demands(NamedTuple):
    builds: set[Build]
    needs: list[Need]
    steps: frozenset[int] = frozenset()  # of its reductions

    @classmethod
    def of(cls, spec: KernelSpec) -> "Demands":
        parts = list(spec.with_parts())
        needs = sorted({part.need for part in parts}, reverse=True)
        steps = frozenset(part.layout.steps for part in parts if part.layout)
        return cls({part.build for part in parts if part.build}, needs, steps)

    def has_room_of(self, other: "Demands") -> bool:
        """Flags aside, which get room to spare."""
        return all(
            any(mine.covers(need._replace(flag_bytes=0)) for mine in self.needs)
            for need in other.needs
        )


class Preparation:
    """One checked call, standing for itself and for every smaller M."""

    def __init__(self, operation: "type[Operation]", group: Group, args: Any, kwargs: Any) -> None:
        given = operation.bound(args, kwargs)
        operation = operation.resolve(given)
        self._operation, self._group, self._comm = operation, group, communicator(group)
        if operation.collective and given["group"] is not group:
            raise ValueError(f"the call's group must be this one, not {given['group']!r}")
        self._a, self._given = given[operation.lead], _as_run(operation, given)
        self._checked = operation.check(self._given | {"group": group})
        with arrays.stream_of(self._a):  # a local matmul's tile depends on the SMs of its stream
            self._call, self._specs = self._checked.specify(given.get("group"))
            self._builds, self._need = self._demands()

    def workspace_bytes(self) -> int:
        link = self._comm.node_link
        return 0 if link is None else self._need.total(link.fabric.memory.granule)

    def carry_out(self) -> None:
        comm, given = self._comm, self._given
        if comm.device.type == "cuda" and streams.capturing(comm.device.index):
            raise ValueError("a CUDA graph is being captured; call prepare before the capture")
        shared = None if comm.dry is None else comm.dry.link  # if all ranks are in this process
        if shared is not None:
            shared.fabric.catch_up(shared.timeout)
        if self._builds:
            _load(driver.gpu(comm.device.index), self._builds)
        # One thread may have the other ranks still to prepare, so nothing may wait for them.
        if comm.dry is not None and self._operation.collective:
            given = given | {"group": dry(self._group)}
            if key := plan.key_of(self._operation, self._given):  # a user's kernel is made now
                plan.get(self._operation, self._given, key, comm.plans)
        signature = faults.extend(getattr(self._call, "signature", ""), step="prepare")
        with comm.lock, arrays.stream_of(self._a), torch.no_grad():
            comm.make_room(signature, self._need)
            if given.get("writer") is None:  # it would write to the caller's params
                for call in (given, *self._checked.smaller(given)):  # for what cuBLAS and NCCL load
                    plan.run(self._operation, call, recorded=False)
                comm.make_room(signature, self._need)  # under a limit, those may have remade it
            if comm.dry is None:
                self._group.synchronize()
        if shared is not None:
            shared.fabric.meet(shared.timeout)

    def _demands(self) -> tuple[set[Build], Need]:
        comm = self._comm
        key = (Demands, REGISTRY.version, *((spec.call, spec.sms) for spec in self._specs))
        with comm.lock:
            return comm.plans.get(key) or keep(comm.plans, key, self._survey())

    def _survey(self) -> tuple[set[Build], Need]:
        link = self._comm.node_link
        limit, granule = (link.fabric.limit, link.fabric.memory.granule) if link else (None, 1)
        found = [Demands.of(spec) for spec in self._specs]
        for call in (spec.call for spec in self._specs):
            if isinstance(call, MatmulCall) and getattr(call, "by_rows", True):
                # Under a limit, a call's parts change at any M.
                found += _sweep(call, call.m if limit is not None else _DENSE_ROWS)
        need = Need()
        for other in (need for demands in found for need in demands.needs):
            need = need.joined(other, granule, limit) or need
        # A shard that starts inside a cell has more cells than one as large that doesn't.
        need = need.joined(Need(2 * need.flag_bytes, 0), granule, limit) or need
        return {build for demands in found for build in demands.builds}, need


def _sweep(call: MatmulCall, dense: int) -> Iterator[Demands]:
    """What the smaller M take. All ranks get the same needs, though their tiles may differ."""
    for first in reversed(range(dense + 1, call.m + 1, _RUN_ROWS)):
        last = min(first + _RUN_ROWS - 1, call.m)
        low, high = _with_rows(call, first), _with_rows(call, last)
        yield from (high, low)
        between = (_with_rows(call, m) for m in range(first + 1, last))
        if high.steps != low.steps or not high.has_room_of(low):  # another protocol takes over
            yield from between
        elif high.builds != low.builds:
            yield from (Demands(demands.builds, []) for demands in between)
    yield from (_with_rows(call, m) for m in range(min(dense, call.m), 0, -1))


def _with_rows(call: MatmulCall, m: int) -> Demands:
    changes: dict[str, Any] = {"m": m}
    if isinstance(call, AllReduceCall):
        changes["axis"], changes["counts"] = shapes.split_of_sum(call.batch, m, call.group.size)
    elif isinstance(call, GroupCall) and getattr(call, "axis", ROWS) == ROWS:
        changes["counts"] = chunk_counts(m, call.group.size)
    return Demands.of(select.specify(changed(call, **changes)))


def _load(gpu: driver.Gpu, builds: set[Build]) -> None:
    order = sorted(builds, key=lambda build: not build.slow)
    for build, _ in zip(order, cache.compile_all(order, gpu.arch, _COMPILE_THREADS), strict=True):
        launch.load(gpu, build)
