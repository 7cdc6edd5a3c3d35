"""Checks of how a call's arguments go together."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from distmm.core import arrays
from distmm.core.arguments import Array
from distmm.kernels.call import FP8, dtype_name

# An operand's dtype, and those that its partials and its result may have.
_NARROW = (torch.bfloat16, torch.float16, torch.float32)
_RESULT_DTYPES = {
    **dict.fromkeys((*_NARROW, FP8), _NARROW),
    torch.float64: (torch.float32, torch.float64),
    torch.complex64: (torch.complex64,),
    torch.complex128: (torch.complex64, torch.complex128),
}


def check_arrays(kinds: dict[str, Array], given: arrays.Named, of_group: Any) -> None:
    """All are dense tensors on the device of the first, which is the group's if given."""
    device, lead = None, next(iter(kinds))
    for name, kind in kinds.items():
        if (value := given[name]) is None and not kind.required:
            continue
        for item in value if kind.many and isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, Tensor):
                place = device or of_group or item.device
                _check_place(name, item, place, lead if device else "the group")
                device = place
            elif item is not None or kind.required:
                raise arrays.not_an_array(name, item)


def _check_place(name: str, tensor: Tensor, device: torch.device, of: str) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, but has layout {tensor.layout}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but {of} is on {device}")


def check_device(name: str, x: Tensor) -> None:
    if not (x.is_cuda or x.is_cpu):
        raise ValueError(f"{name} is on device {x.device}, but must be on the CPU or a CUDA GPU")


def check_operands(a: Tensor, b: Tensor) -> None:
    for name, tensor in (("a", a), ("b", b)):
        if tensor.dtype not in _RESULT_DTYPES:
            raise TypeError(
                f"{name} has dtype {dtype_name(tensor.dtype)}, but must be one of "
                f"{', '.join(map(dtype_name, _RESULT_DTYPES))}"
            )
    if a.dtype != b.dtype and not (b.dtype == FP8 and a.dtype.itemsize == 2):
        raise TypeError(f"a has dtype {dtype_name(a.dtype)}, but b has {dtype_name(b.dtype)}")


def check_dtype(name: str, given: Any, operands: torch.dtype, default: torch.dtype) -> torch.dtype:
    if given is not None and given not in _RESULT_DTYPES[operands]:
        raise TypeError(
            f"{name} is {dtype_name(given)}, but with {dtype_name(operands)} operands must be "
            f"one of {', '.join(map(dtype_name, _RESULT_DTYPES[operands]))}"
        )
    return default if given is None else given


def check_accumulator(dtype: torch.dtype, a: Tensor, b: Any) -> None:
    """For an `out` that the result is added to. Other faults of the operands are left to later."""
    weight = next(iter(arrays.leaves(b)), a)
    operands = FP8 if getattr(weight, "dtype", None) == FP8 else a.dtype
    if operands in _RESULT_DTYPES:
        check_dtype("the dtype of out", dtype, operands, dtype)


@cache
def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return narrow in _RESULT_DTYPES and narrow != FP8 and torch.promote_types(narrow, wide) == wide


def check_bias(
    bias: Tensor | None, n: int, out_dtype: torch.dtype, experts: int | None = None, side: str = ""
) -> None:
    if bias is None:
        return
    name = f"bias_{side}" if side else "bias"
    form, shape = ("[N]", (n,)) if experts is None else ("[E, N]", (experts, n))
    if bias.shape != shape:
        raise ValueError(
            f"{name} must have shape {form} = {list(shape)}, but has {list(bias.shape)}"
        )
    if not holds(out_dtype, bias.dtype):
        raise TypeError(
            f"{name} has dtype {dtype_name(bias.dtype)}, which the result's dtype, "
            f"{dtype_name(out_dtype)}, can't hold; convert it"
        )


def check_leads_with_experts(name: str, scale: Tensor | None, experts: int) -> None:
    if scale is not None and math.prod(scale.shape) != 1 and scale.shape[0] != experts:
        raise ValueError(f"{name} must lead with E = {experts}, but has shape {list(scale.shape)}")


def check_out(
    out: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, lead: str = "a"
) -> None:
    if not isinstance(out, Tensor):
        raise arrays.not_an_array("out", out)
    _check_place("out", out, device, lead)
    if out.dtype != dtype:
        raise TypeError(
            f"out has dtype {dtype_name(out.dtype)}, but the result has {dtype_name(dtype)}"
            + "; out_dtype chooses another" * (dtype.itemsize > 1 and lead == "a")
        )
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but the result has {list(shape)}")
