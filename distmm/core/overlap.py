"""Checks that the caller's `out` overlaps neither itself nor what the call reads."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from distmm.core import arrays

if TYPE_CHECKING:
    from distmm.core.operation import Given, Operation


def check_outs(checked: "Operation", given: "Given", outs: list[Any]) -> None:
    others = arrays.labelled(checked.arrays, given)
    for result, out in zip(checked.results, outs, strict=False):
        if out is None:
            continue
        if not out.is_contiguous() and _overlaps_itself(out):
            raise ValueError(f"out has strides {out.stride()}, under which its elements overlap")
        storage = out.untyped_storage()
        start = storage.data_ptr()
        end = start + storage.nbytes()
        for name, tensor in others.items():
            theirs = tensor.untyped_storage()
            address = theirs.data_ptr()
            if address >= end or start >= address + theirs.nbytes():
                continue
            if not (name == result.may_be and _same(out, tensor)) and _overlap(out, tensor):
                raise ValueError(f"out overlaps {name} in memory; give the result its own")
        others[result.name] = out


def sparing_inputs(checked: "Operation", given: "Given", results: list[Tensor]) -> list[Tensor]:
    """The results, with a copy in place of one that is also an input."""
    inputs = (given.get(result.may_be) for result in checked.results)
    pairs = zip(results, inputs, strict=True)
    return [out.clone() if x is not None and _same(out, x) else out for out, x in pairs]


def _same(x: Tensor, y: Tensor) -> bool:
    return x.data_ptr() == y.data_ptr() and (x.dtype, x.stride()) == (y.dtype, y.stride())


def _overlaps_itself(tensor: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def _overlap(x: Tensor, y: Tensor) -> bool:
    """Exact, so that interleaved views of one buffer pass."""
    if x.numel() == 0 or y.numel() == 0:
        return False
    return bool(np.shares_memory(_addresses(x), _addresses(y)))


def _addresses(tensor: Tensor) -> Any:
    """A NumPy array at the tensor's addresses, which is never read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
