"""The caller's arrays as torch tensors, and results as the caller's kind of array."""

import numbers
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from distmm.jit import driver

Tensor = torch.Tensor

_PER_THREAD_STREAM = 2  # CU_STREAM_PER_THREAD
# The arguments that hold arrays, or lists of them.
NAMES = ("a", "b", "bias", "out", "scale_a", "scale_b", "residual", "weight", "norm_bias")

_PLAIN = (Tensor, torch.nn.Parameter)
_REQUIRED = ("a", "b", "weight")
# Tensors with no memory of their own, whose `__torch_dispatch__` takes any operator.
_WRAPPERS = ("AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor")

autocasting = torch._C._is_any_autocast_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack


def plain(*arrays: Any) -> bool:
    """Whether an operation can take `a`, `b` and the rest as they are, unseen by torch."""
    if is_dynamo_compiling() or autocasting() or dispatch_modes():
        return False
    for tensor in arrays:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return arrays[0] is not None and arrays[1] is not None


def wrapped(array: Any) -> bool:
    return type(array) not in _PLAIN and type(array).__name__ in _WRAPPERS


def dispatchable(array: Any) -> bool:
    """Whether an operator can take it."""
    return _has_memory(array) or wrapped(array)


def as_tensors(
    arrays: dict[str, Any], lists: tuple[str, ...] = (), for_operator: bool = False
) -> dict[str, Any]:
    """Views of the same memory, where its layout allows. Those named in `lists` may be lists.

    An operator takes tensors as they are, with their gradients.
    """
    kind = "torch" if for_operator else _kind("a", arrays["a"])

    def convert(name: str, array: Any, may_be_list: bool) -> Any:
        if array is None and name not in _REQUIRED:
            return None
        if for_operator and dispatchable(array):
            return array
        if may_be_list and isinstance(array, (list, tuple)):
            return [convert(name, item, False) for item in array]
        if name.startswith("scale") and isinstance(array, numbers.Real):
            device = arrays["a"].device if kind == "torch" else "cpu"
            return torch.full((), float(array), dtype=torch.float32, device=device)
        if (found := _kind(name, array)) != kind:
            raise TypeError(f"a is a {kind} array but {name} is a {found} array; use one kind")
        return _as_tensor(name, array, kind)

    return {name: convert(name, array, name in lists) for name, array in arrays.items()}


def view(name: str, array: Any) -> Tensor:
    """A tensor on the array's own memory, whatever its dtype."""
    kind = _kind(name, array)
    if kind == "torch":
        return _as_tensor(name, array, kind)
    if not (_viewable(array) and getattr(array.flags, "writeable", True)):
        raise ValueError(f"{name} must be contiguous, writable and in the machine's byte order")
    return torch.from_dlpack(array)


def adapt(operation: Callable[..., Any], lists: tuple[str, ...] = (), **arrays: Any) -> Any:
    """Run `operation`, which takes plain tensors by these names, on any kind of array."""
    tensors = as_tensors(arrays, lists)
    kind = _kind("a", arrays["a"])
    outs = dict(zip(map(id, leaves(tensors["out"])), leaves(arrays["out"]), strict=True))

    def give_back(result: Tensor) -> Any:
        if (out := outs.get(id(result))) is not None:
            if kind == "NumPy" and not _viewable(out):
                out[...] = result.numpy()
            return out
        if kind == "torch":
            return result
        if result.dtype == torch.bfloat16:
            raise TypeError(f"out_dtype is bfloat16, which {kind} doesn't have")
        return result.numpy() if kind == "NumPy" else _cupy().from_dlpack(_InOrder(result))

    with _cupy_stream(tensors["a"].device) if kind == "CuPy" else nullcontext():
        return map_leaves(give_back, operation(**tensors))


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (list, tuple)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def map_leaves(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, (list, tuple)):
        return type(tree)(map_leaves(function, branch) for branch in tree)
    return function(tree)


def _has_memory(array: Any) -> bool:
    return isinstance(array, Tensor) and (
        type(array) in _PLAIN or type(array).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def _kind(name: str, array: Any) -> str:
    if _has_memory(array):
        return "torch"
    if isinstance(array, np.ndarray):
        return "NumPy"
    if type(array).__module__.startswith("cupy") and isinstance(array, _cupy().ndarray):
        return "CuPy"
    raise TypeError(
        f"{name} must be a plain torch tensor or a NumPy or CuPy array, not {type(array).__name__}"
    )


def _viewable(array: Any) -> bool:
    """Whether torch can view the array's memory."""
    whole_steps = all(s >= 0 and s % array.itemsize == 0 for s in array.strides)
    return whole_steps and array.dtype.isnative and getattr(array.flags, "aligned", True)


def _as_tensor(name: str, array: Any, kind: str) -> Tensor:
    if kind == "torch":
        return array.detach().as_subclass(Tensor)  # type: ignore[no-any-return]
    if array.dtype.kind not in "fc":
        raise TypeError(f"{name} has dtype {array.dtype}, but must be floating-point or complex")
    if kind == "CuPy":
        if name == "out" and not _viewable(array):
            raise ValueError(f"out has strides {array.strides}; a CuPy out can't run backwards")
        with _cupy_stream(torch.device("cuda", array.device.id)):
            return torch.from_dlpack(array if _viewable(array) else array.copy())
    if not array.flags.writeable:
        if name == "out":
            raise ValueError("out is read-only")
        array = np.asarray(_Writable(array))
    if not _viewable(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


class _Writable:
    """Hides that an input is read-only, of which torch would warn. Nothing writes to it."""

    def __init__(self, array: Any) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


class _InOrder:
    """Exports a tensor that is already ordered with the taker's stream, which torch may refuse."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**{**options, "stream": -1})


def _cupy() -> Any:
    import cupy

    return cupy


def _cupy_stream(device: torch.device) -> Any:
    """Make CuPy's current stream torch's."""
    handle = _cupy().cuda.get_current_stream(device.index).ptr
    # Torch's pool takes all threads' own default streams for one, and would give one thread memory
    # that another's kernel has yet to use. The shared default stream is ordered with them all.
    if handle == 0 or (handle == _PER_THREAD_STREAM and driver.capture_id(handle) is None):
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(handle, device))
