"""Checks of the arguments that all operations take."""

import math
import numbers
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from distmm.comm.group import Group
from distmm.kernels.call import FP8, Norm, accumulator

Tensor = torch.Tensor

# An operand's dtype, and those that its partials and its result may have.
_FAMILIES = {
    **dict.fromkeys(
        (torch.bfloat16, torch.float16, torch.float32, FP8),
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


def check_group(group: Any) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"group must be what distmm.init returns, not {type(group).__name__}")


def _check_place(name: str, tensor: Tensor, device: torch.device, of: str) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, but has layout {tensor.layout}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but {of} is on {device}")


def check_operands(
    a: Tensor, b: Tensor, bias: Tensor | None, device: torch.device, of: str
) -> None:
    """`of` says whose device it is."""
    for name, tensor in (("a", a), ("b", b), ("bias", bias)):
        if tensor is None:
            continue
        _check_place(name, tensor, device, of)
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


def check_out_dtype(given: Any, operands: torch.dtype) -> torch.dtype:
    return check_dtype(
        "out_dtype", given, operands, torch.bfloat16 if operands == FP8 else operands
    )


def check_scales(a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None) -> None:
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if scale is None:
            continue
        if a.dtype != FP8:
            raise TypeError(f"{name} is for {dtype_name(FP8)} operands, not {dtype_name(a.dtype)}")
        _check_place(name, scale, a.device, "a")
        if scale.dtype != torch.float32:
            raise TypeError(f"{name} has dtype {dtype_name(scale.dtype)}, but must be float32")
        full = [*a.shape[:-1], 1] if name == "scale_a" else [*b.shape[:-2], 1, *b.shape[-1:]]
        given = [*scale.shape, 1] if name == "scale_a" and scale.ndim == 1 else list(scale.shape)
        sides = zip(reversed(given), reversed(full), strict=False)
        if scale.numel() != 1 and (
            len(given) > len(full) or any(x not in (1, y) for x, y in sides)
        ):
            raise ValueError(
                f"{name} has shape {list(scale.shape)}, but must have one element or broadcast "
                f"to {full}"
            )


def check_op(op: Any) -> None:
    if not isinstance(op, str) or op not in ("sum", "avg"):
        raise ValueError(f'op must be "sum" or "avg", not {op!r}')


def check_norm_options(kind: Any, eps: Any) -> float:
    """Returns `eps`."""
    if not isinstance(kind, str) or kind not in ("rms", "layer"):
        raise ValueError(f'norm must be "rms" or "layer", not {kind!r}')
    if not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a real number, not {eps!r}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be finite and not negative, but is {eps}")
    return float(eps)


def check_norm(
    kind: Any,
    eps: Any,
    a: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    residual: Tensor | None,
    weight: Tensor,
    norm_bias: Tensor | None,
) -> Norm:
    """`shape` and `dtype` are the result's."""
    eps = check_norm_options(kind, eps)
    if dtype.is_complex:
        raise TypeError(f"a has dtype {dtype_name(a.dtype)}, but a norm takes real numbers")
    for name, tensor, wanted, widest in (
        ("residual", residual, shape, dtype),
        ("weight", weight, shape[-1:], accumulator(a.dtype)),
        ("norm_bias", norm_bias, shape[-1:], accumulator(a.dtype)),
    ):
        if tensor is None:
            continue
        _check_place(name, tensor, a.device, "a")
        if tensor.shape != wanted:
            raise ValueError(f"{name} must have shape {list(wanted)}, but has {list(tensor.shape)}")
        if not _holds(widest, tensor.dtype):
            raise TypeError(
                f"{name} has dtype {dtype_name(tensor.dtype)}, but must have one whose values "
                f"{dtype_name(widest)} holds; convert it"
            )
    return Norm(kind, eps)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return narrow in _FAMILIES and narrow != FP8 and torch.promote_types(narrow, wide) == wide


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
    if not _holds(out_dtype, bias.dtype):
        raise TypeError(
            f"bias has dtype {dtype_name(bias.dtype)}, which the result's dtype, "
            f"{dtype_name(out_dtype)}, can't hold; convert it"
        )


def check_out_form(
    out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    _check_place("out", out, device, "a")
    if out.dtype != dtype:
        raise TypeError(
            f"out has dtype {dtype_name(out.dtype)}, but the result has {dtype_name(dtype)}; "
            "out_dtype chooses another"
        )
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but the result has {list(shape)}")


def check_out(
    out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, inputs: dict[str, Any]
) -> None:
    check_out_form(out, shape, dtype, inputs["a"].device)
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


def same_view(x: Tensor, y: Tensor) -> bool:
    return (x.data_ptr(), x.dtype, x.shape, x.stride()) == (
        y.data_ptr(),
        y.dtype,
        y.shape,
        y.stride(),
    )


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
