"""`grouped_matmul` and its weights' gradient by torch. The host reads the offsets, and so waits."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from distmm.jit.streams import capturing
from distmm.kernels.fallback.arithmetic import multiply
from distmm.kernels.fallback.cpu import TorchMatmul
from distmm.kernels.spec import Kernel
from distmm.registry import register_builtin


def _runs(offsets: Tensor, rows: int) -> Iterator[slice]:
    """Of each expert, as csrc/gemm/experts.cuh finds them."""
    if offsets.is_cuda and capturing(offsets.device.index):
        raise ValueError(
            "a CUDA graph is being captured, but this grouped_matmul falls back to a kernel that "
            "reads offsets on the host; distmm.explain says why"
        )
    ends = accumulate((min(end, rows) for end in offsets.tolist()), max, initial=0)
    return (slice(*run) for run in pairwise(ends))


@register_builtin("grouped_matmul")
class ExpertByExpert(TorchMatmul):
    def __call__(self, a: Tensor, b: Any, bias: Any, out: Tensor, **named: Any) -> None:
        runs = list(_runs(named.pop("offsets"), len(a)))
        for expert, rows in enumerate(runs):
            if rows.start < rows.stop:
                own = {
                    name: _of(x, expert if name == "scale_b" else rows) for name, x in named.items()
                }
                super().__call__(a[rows], _of(b, expert), _of(bias, expert), out[rows], **own)
        for result in () if self._call.accumulate else (out, named.get("kept", out)):
            result[runs[-1].stop :] = 0


def _of(tensors: Any, index: int | slice) -> Any:
    """Of a tensor, a gated pair or None."""
    if isinstance(tensors, tuple):
        return tuple(x[index] for x in tensors)
    return None if tensors is None else tensors[index]


@register_builtin("grouped_outer")
class OuterByExpert(Kernel):
    def __call__(self, a: Tensor, b: Tensor, bias: None, out: Tensor, offsets: Tensor) -> None:
        for rows, result in zip(_runs(offsets, len(a)), out, strict=True):
            multiply(self._call, a[rows].T, b[rows], None, result)
