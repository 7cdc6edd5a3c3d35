"""The CPU kernels: torch's matmul, and partials in shared memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import cast

import torch

from distmm.group.host_link import Flags, HostLink
from distmm.group.memory import Mapping
from distmm.group.workspace import Need, Workspace
from distmm.jit import survey
from distmm.kernels.arithmetic import multiply, sum_partials
from distmm.kernels.call import MatmulCall, ReduceScatterCall
from distmm.kernels.collective import LinkKernel, link_of
from distmm.registry import register_builtin

Tensor = torch.Tensor


class TorchMatmul:
    takes_fp8 = True

    def __init__(self, call: MatmulCall) -> None:
        self._call = call

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **scales: Tensor
    ) -> None:
        multiply(self._call, a, b, bias, out, **scales)


@register_builtin("matmul", type="cpu")
class CpuMatmul(TorchMatmul):
    pass


@register_builtin("matmul_reduce_scatter", type="cpu")
class CpuReduceScatter(LinkKernel):
    """Each rank multiplies straight into its own workspace, where the owners read their pieces."""

    def __init__(self, call: ReduceScatterCall) -> None:
        self._call = call
        self._link = link = cast(HostLink, link_of(call))
        self._need = Need(ctypes.sizeof(Flags), math.prod(call.shape) * call.wire_dtype.itemsize)
        survey.note(self._need)
        self._strides = (call.m * call.n, call.n, 1)
        self._piece = call.piece_shape(link.rank)
        self._piece_start = call.starts[link.rank] * self._strides[call.axis]

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **scales: Tensor
    ) -> None:
        call, link = self._call, self._link
        workspace = link.reserve(call.signature, self._need)

        def send(half: int) -> None:
            partial = self._view(workspace, half, link.rank, call.shape[-a.ndim :], 0)
            multiply(call, a, b, None, partial, **scales)

        half = link.exchange(call.signature, send)
        if call.counts[link.rank]:
            pieces = [
                self._view(workspace, half, rank, self._piece[-out.ndim :], self._piece_start)
                for rank in range(link.size)
            ]
            sum_partials(call, pieces, bias, out)

    def _view(
        self, workspace: Workspace[Mapping], half: int, rank: int, shape: Sequence[int], start: int
    ) -> Tensor:
        """A box of a rank's partial. Not kept: the memory may be replaced."""
        dtype = self._call.wire_dtype
        flag_bytes, half_bytes = workspace.capacity
        start += (flag_bytes + half * half_bytes) // dtype.itemsize
        memory = torch.frombuffer(workspace.views[rank], dtype=dtype)
        return memory.as_strided(shape, self._strides[-len(shape) :], start)
