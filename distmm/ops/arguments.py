"""Checks of the arguments that all operations take."""

import numbers
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

Tensor = torch.Tensor

# An operand's dtype, and those that its partials and its result may have.
_FAMILIES = {
    **dict.fromkeys(
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float16, torch.float32),
    ),
    torch.float64: (torch.float32, torch.float64),
    torch.complex64: (torch.complex64,),
    torch.complex128: (torch.complex64, torch.complex128),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def traits(tensor: Tensor | None) -> Any:
    """All of a tensor that a plan depends on."""
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device, tensor.layout)


def check_operands(
    a: Tensor, b: Tensor, bias: Tensor | None, device: torch.device, of: str
) -> None:
    """`of` says whose device it is."""
    for name, tensor in (("a", a), ("b", b), ("bias", bias)):
        if tensor is None:
            continue
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, but has layout {tensor.layout}")
        if tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}, but {of} is on {device}")
        if tensor.dtype not in _FAMILIES:
            raise TypeError(
                f"{name} has dtype {dtype_name(tensor.dtype)}, but must be one of "
                f"{', '.join(map(dtype_name, _FAMILIES))}"
            )
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"a is on device {device}, but must be on the CPU or a CUDA GPU")
    if a.dtype != b.dtype:
        raise TypeError(f"a has dtype {dtype_name(a.dtype)}, but b has {dtype_name(b.dtype)}")


def check_dtype(name: str, given: Any, operands: torch.dtype, default: torch.dtype) -> torch.dtype:
    if given is None:
        return default
    if not isinstance(given, torch.dtype):
        try:
            given = torch.from_numpy(np.empty(0, np.dtype(given))).dtype
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a torch or NumPy dtype, not {given!r}") from None
    allowed = _FAMILIES[operands]
    if given not in allowed:
        raise TypeError(
            f"{name} is {dtype_name(given)}, but with {dtype_name(operands)} operands must be "
            f"one of {', '.join(map(dtype_name, allowed))}"
        )
    assert isinstance(given, torch.dtype)
    return given


def check_alpha(alpha: Any, dtype: torch.dtype) -> float | complex:
    if isinstance(alpha, numbers.Real):
        return float(alpha)
    if dtype.is_complex and isinstance(alpha, numbers.Complex):
        return complex(alpha)
    raise TypeError(f"alpha must be a {'' if dtype.is_complex else 'real '}number, not {alpha!r}")


def check_bias(bias: Tensor | None, n: int, out_dtype: torch.dtype) -> None:
    if bias is None:
        return
    if bias.shape != (n,):
        raise ValueError(f"bias must have shape [N] = [{n}], but has {list(bias.shape)}")
    if torch.promote_types(bias.dtype, out_dtype) != out_dtype:
        raise TypeError(
            f"bias has dtype {dtype_name(bias.dtype)}, which the result's dtype, "
            f"{dtype_name(out_dtype)}, can't hold; convert it"
        )


def check_out(
    out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, inputs: dict[str, Any]
) -> None:
    device = inputs["a"].device
    if out.layout != torch.strided:
        raise TypeError(f"out must be a dense tensor, but has layout {out.layout}")
    if out.device != device:
        raise ValueError(f"out is on device {out.device}, but a is on {device}")
    if out.dtype != dtype:
        raise TypeError(
            f"out has dtype {dtype_name(out.dtype)}, but the result has {dtype_name(dtype)}; "
            "out_dtype chooses another"
        )
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but the result has {list(shape)}")
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError(f"out has strides {out.stride()}, under which its elements overlap")
    storage = out.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for name, tensor in inputs.items():
        if tensor is None:
            continue
        theirs = tensor.untyped_storage()
        address = theirs.data_ptr()
        if address < end and start < address + theirs.nbytes() and _overlap(out, tensor):
            raise ValueError(f"out overlaps {name} in memory; give the result its own")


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
