"""The CPU kernels: torch's matmul, and slots in shared memory."""

import ctypes
import math
from typing import cast

import torch

from distmm.group.host_link import Flags, HostLink
from distmm.group.memory import Mapping
from distmm.group.workspace import Need, Workspace
from distmm.jit import survey
from distmm.kernels.arithmetic import multiply, partial_product, sum_partials
from distmm.kernels.call import FP8, ROWS, MatmulCall, ReduceScatterCall
from distmm.kernels.collective import LinkKernel, link_of
from distmm.kernels.slots import CELL_BYTES
from distmm.registry import register_builtin
from distmm.splits import round_up

Tensor = torch.Tensor

# With this many rows an owner, reading b once for each costs less than copying the product.
_DIRECT_ROWS = 256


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
    def __init__(self, call: ReduceScatterCall) -> None:
        self._call = call
        self._link = cast(HostLink, link_of(call))
        # Slots hold dense pieces here, so that torch can multiply straight into them.
        largest = max(math.prod(call.piece_shape(rank)) for rank in range(call.group.size))
        self._slot_bytes = round_up(largest * call.wire_dtype.itemsize, CELL_BYTES)
        self._need = Need(ctypes.sizeof(Flags), call.group.size * self._slot_bytes)
        survey.note(self._need)
        self._direct = call.axis == ROWS and max(call.counts) >= _DIRECT_ROWS and call.dtype != FP8

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **scales: Tensor
    ) -> None:
        call, link = self._call, self._link
        workspace = link.reserve(call.signature, self._need)

        def send(half: int) -> None:
            partial = None if self._direct else partial_product(call, a, b, **scales)
            for step in range(1, link.size + 1):
                owner = (link.rank + step) % link.size
                if not call.counts[owner]:
                    continue
                slot = self._slots(workspace, half, owner)[link.rank]
                if partial is None:
                    multiply(call, call.piece(a, owner), b, None, slot if a.ndim == 3 else slot[0])
                else:
                    slot.copy_(call.piece(partial, owner))

        half = link.exchange(call.signature, send)
        if call.counts[link.rank]:
            sum_partials(call, self._slots(workspace, half, link.rank).unbind(), bias, out)

    def _slots(self, workspace: Workspace[Mapping], half: int, owner: int) -> Tensor:
        """The owner's slots, as `[source, batch, m, n]`. Not kept: the memory may be replaced."""
        dtype, (batch, m, n) = self._call.wire_dtype, self._call.piece_shape(owner)
        flag_bytes, half_bytes = workspace.capacity
        return torch.frombuffer(workspace.views[owner], dtype=dtype).as_strided(
            (self._link.size, batch, m, n),
            (self._slot_bytes // dtype.itemsize, m * n, n, 1),
            (flag_bytes + half * half_bytes) // dtype.itemsize,
        )
