"""`Group.prepare` and `Group.workspace_needed`.

The kernels' constructors say what they take, so a survey of them over every M finds all there is to
load and the workspace that serves it.
"""

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distmm.comm import devices, faults
from distmm.comm.group import Group
from distmm.comm.workspace import Need
from distmm.jit import cache, driver, launch, survey
from distmm.jit.build import Build
from distmm.kernels.call import ROWS, AllGatherCall, AllReduceCall, MatmulCall, ReduceScatterCall
from distmm.ops import (
    all_gather,
    arguments,
    dispatch,
    gather_plan,
    matmul,
    reduction,
    routing,
    shapes,
)
from distmm.ops.plan import keep
from distmm.ops.writer import code_of
from distmm.registry import REGISTRY
from distmm.splits import chunk_counts

# Up to here every M is surveyed. Beyond, the ends of each run of rows stand for it if they agree.
_DENSE_ROWS = 1024
_RUN_ROWS = 64
_COMPILE_THREADS = 4


class Demands(NamedTuple):
    builds: frozenset[Build]
    need: Need


class Preparation:
    """One checked call, standing for itself and for every smaller M."""

    def __init__(
        self, group: Group, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        group.check()
        self._group, self._team, self._function = group, group._team, function
        self._link = group._team.node_link
        self._arguments = _as_run(dispatch.bind(function, args, kwargs))
        given = dispatch.with_tensors(function, self._arguments)
        self._gather: gather_plan.Checked | None = None
        self._calls: list[MatmulCall]
        if "group" not in given:
            arguments.check_operands(given["a"], given["b"], None, group.device, "the group")
            del given["strict"]
            given["writer"] = code_of(given["writer"])
            self._calls = [matmul.check(**given)[0]]
        elif given["group"] is not group:
            raise ValueError(f"the call's group must be this one, not {given['group']!r}")
        elif "gather_dim" in given:
            self._gather = gather = all_gather.check(**given)
            fused = gather.lead if gather.call.by_rows else None
            followers = [call for i, (call, _) in enumerate(gather.products) if i != fused]
            self._calls = [gather.call, *followers]
        else:
            options = reduction.take_options("scatter_dim" in given, given)
            self._calls = [reduction.check(options=options, **given)[0]]

    def workspace_bytes(self) -> int:
        need = self._demands().need
        return 0 if self._link is None else need.total(self._link.fabric.memory.granule)

    def carry_out(self) -> None:
        team, link = self._team, self._link
        if team.device.type == "cuda" and devices.capturing(team.device.index):
            raise ValueError("a CUDA graph is being captured; call prepare before the capture")
        builds, need = self._demands()
        if builds:
            _load(driver.gpu(team.device.index), builds)
        # One thread may have the other ranks still to prepare, so nothing may wait for them.
        alone = link is not None and link.fabric.one_thread
        signature = faults.extend(getattr(self._calls[0], "signature", ""), step="prepare")
        with team.lock, link.rehearsal() if link and alone else nullcontext(), torch.no_grad():
            team.make_room(signature, need)
            if self._calls[0].writer is None:  # it would write to the caller's params
                with torch.autocast(team.device.type, enabled=False):
                    for call in self._warm_ups():
                        self._function(**call)
                team.make_room(signature, need)  # under a limit, one of those may have remade it
        if not alone:
            self._group.synchronize()

    def _warm_ups(self) -> Iterator[dict[str, Any]]:
        """The call, and the same at each smaller power of two, for what cuBLAS and NCCL load."""
        call = self._arguments
        yield call
        a, counts = call["a"], self._counts_of_m()
        top = max(counts) if counts and self._gather else a.shape[-2]
        for m in (1 << power for power in range(max(0, top - 1).bit_length())):
            changes = {"a": a[..., :m, :], "residual": None, "scale_a": None}
            if counts:
                changes["counts"] = [min(count, m) for count in counts] if self._gather else None
            yield {name: changes.get(name, value) for name, value in call.items()}

    def _counts_of_m(self) -> shapes.Shape | None:
        """The caller's `counts`, if it is M that they split."""
        call = self._arguments
        if call.get("counts") is None:
            return None
        dim = call["gather_dim" if self._gather else "scatter_dim"]
        ndim = call["a"].ndim if self._gather else max(call["a"].ndim, call["b"].ndim)
        return shapes.as_counts(call["counts"]) if dim % ndim == ndim - 2 else None

    def _demands(self) -> Demands:
        team = self._team
        # A local matmul's tile depends on the SMs of its stream.
        stream = devices.current_stream(team.device.index) if team.device.type == "cuda" else None
        key = (Demands, *self._calls, stream, REGISTRY.version)
        with team.lock:
            demands: Demands = team.plans.get(key) or keep(team.plans, key, self._survey())
        return demands

    def _survey(self) -> Demands:
        limit = None if self._link is None else self._link.fabric.limit
        noted: list[set[Hashable]] = []
        if self._gather is not None:
            with survey.taken() as whole:
                gather_plan.GatherPlan(self._gather, False)
            noted.append(whole)
        for call in self._calls:
            noted.append(_taken_by(call))
            if not isinstance(call, AllGatherCall) or call.by_rows:
                # A call's parts change at any M.
                noted += _sweep(call, call.m if limit is not None else _DENSE_ROWS)
        builds = frozenset(build for taken in noted for build in _builds(taken))
        granule = 1 if self._link is None else self._link.fabric.memory.granule
        need = Need()
        for other in (need for taken in noted for need in _needs(taken)):
            need = need.joined(other, granule, limit) or need
        # A shard that starts inside a cell has more cells than one as large that doesn't.
        spare_flags = Need(2 * need.flag_bytes, 0)
        return Demands(builds, need.joined(spare_flags, granule, limit) or need)


def _as_run(call: dict[str, Any]) -> dict[str, Any]:
    """The arguments as autocast would leave them, and with no `out`."""
    if call["out"] is None and isinstance(call["a"], torch.Tensor):
        dtypes = {name: value for name, value in call.items() if name.endswith("_dtype")}
        call |= routing.autocast(call, dtypes)
    return call | {"out": None}


def _sweep(call: MatmulCall, dense: int) -> Iterator[set[Hashable]]:
    """What the smaller M take. All ranks get the same needs, though their tiles may differ."""
    for first in reversed(range(dense + 1, call.m + 1, _RUN_ROWS)):
        last = min(first + _RUN_ROWS - 1, call.m)
        low, high = (_taken_by(_with_rows(call, m)) for m in (first, last))
        yield from (high, low)
        between = (_taken_by(_with_rows(call, m)) for m in range(first + 1, last))
        if _largest_buffer(high) < _largest_buffer(low):  # another form takes over
            yield from between
        elif _builds(high) != _builds(low):
            yield from map(_builds, between)
    yield from (_taken_by(_with_rows(call, m)) for m in range(min(dense, call.m), 0, -1))


def _builds(taken: set[Hashable]) -> set[Any]:
    return {x for x in taken if isinstance(x, Build)}


def _needs(taken: set[Hashable]) -> list[Need]:
    return sorted((x for x in taken if isinstance(x, Need)), reverse=True)


def _largest_buffer(taken: set[Hashable]) -> int:
    return max((need.buffer_bytes for need in _needs(taken)), default=0)


def _with_rows(call: MatmulCall, m: int) -> MatmulCall:
    if isinstance(call, AllReduceCall):
        axis, counts = shapes.split_of_sum(call.batch, m, call.group.size)
        return replace(call, m=m, axis=axis, counts=counts)
    if isinstance(call, AllGatherCall) or (
        isinstance(call, ReduceScatterCall) and call.axis == ROWS
    ):
        return replace(call, m=m, counts=chunk_counts(m, call.group.size))
    return replace(call, m=m)


def _taken_by(call: MatmulCall) -> set[Hashable]:
    with survey.taken() as taken:
        if isinstance(call, ReduceScatterCall):
            reduction.kernel_for(call)
        elif not isinstance(call, AllGatherCall):
            matmul.kernel_for(call, strict=False)
        elif call.batch * call.m * call.k:
            dispatch.permitted(gather_plan.select(call), strict=False)(call)
    return taken


def _load(gpu: driver.Gpu, builds: frozenset[Build]) -> None:
    with ThreadPoolExecutor(min(_COMPILE_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda build: cache.compiled(build, gpu.arch), builds))
    for build in builds:
        launch.load(gpu, build)


Group._preparation = Preparation
