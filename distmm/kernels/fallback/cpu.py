"""The CPU kernels: torch's matmul, and partials in shared memory."""

import ctypes
import math
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from distmm.comm.host_link import Flags, HostLink
from distmm.comm.memory import Mapping
from distmm.comm.workspace import Need, Workspace
from distmm.kernels.call import Bias, ReduceScatterCall
from distmm.kernels.fallback.activations import multiply_and_finish
from distmm.kernels.fallback.arithmetic import multiply, sum_partials
from distmm.kernels.spec import Kernel, KernelSpec, LinkKernel
from distmm.registry import register_builtin


class TorchMatmul(Kernel):
    def __call__(self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, **named: Any) -> None:
        call = self._call
        compute = multiply_and_finish if call.activation or call.accumulate else multiply
        compute(call, a, b, bias, out, **named)


@register_builtin("matmul", type="cpu")
class CpuMatmul(TorchMatmul):
    pass


class _Views(NamedTuple):
    """Of one buffer of the workspaces."""

    partial: Tensor  # this rank's, whole
    shards: list[Tensor]  # what this rank owns of each rank's


@register_builtin("matmul_reduce_scatter", type="cpu")
class CpuReduceScatter(LinkKernel):
    """Each rank multiplies straight into its own workspace, where the owners read their shards."""

    @classmethod
    def specify(cls, call: ReduceScatterCall) -> KernelSpec:
        need = Need(ctypes.sizeof(Flags), math.prod(call.shape) * call.wire_dtype.itemsize)
        return KernelSpec(cls, call, need=need)

    def _bind(self, spec: KernelSpec) -> None:
        self._link, self._need = cast(HostLink, self._call.comm.link), spec.need
        # They go with their workspace, which is unmapped when it is replaced.
        self._views = WeakKeyDictionary[Workspace[Mapping], list[_Views]]()

    def __call__(self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, **scales: Tensor) -> None:
        call, link = self._call, self._link
        workspace = link.reserve(call.signature, self._need)
        views = self._views.get(workspace)
        if views is None or views[0].partial.ndim != a.ndim:
            views = [self._views_of(workspace, buffer, a.ndim) for buffer in (0, 1)]
            self._views[workspace] = views

        def send(buffer: int) -> None:
            multiply(call, a, b, None, views[buffer].partial, **scales)

        shards = views[link.exchange(call.signature, send)].shards
        if shards:
            sum_partials(call, shards, bias, out)

    def _views_of(self, workspace: Workspace[Mapping], buffer: int, ndim: int) -> _Views:
        call, rank = self._call, self._link.rank
        flag_bytes, buffer_bytes, _ = workspace.capacity
        start = (flag_bytes + buffer * buffer_bytes) // call.wire_dtype.itemsize
        strides = (call.m * call.n, call.n, 1)

        def box(view: Mapping, shape: tuple[int, ...], offset: int) -> Tensor:
            memory = torch.frombuffer(view, dtype=call.wire_dtype)
            return memory.as_strided(shape[-ndim:], strides[-ndim:], start + offset)

        shard, offset = call.shard_shape(rank), call.starts[rank] * strides[call.axis]
        with torch.inference_mode(False):  # else a call outside that mode couldn't write to them
            shards = [box(view, shard, offset) for view in workspace.views if call.counts[rank]]
            return _Views(box(workspace.views[rank], call.shape, 0), shards)
