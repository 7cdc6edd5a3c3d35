"""The caller's arrays as torch tensors, and results as the caller's kind of array."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distmm.jit import driver

Named = dict[str, Any]

PLAIN = (Tensor, torch.nn.Parameter)

_PER_THREAD_STREAM = 2  # CU_STREAM_PER_THREAD
# Tensors with no memory of their own, whose `__torch_dispatch__` takes any operator.
_WRAPPERS = ("AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor")


def leaves(tree: Any) -> list[Any]:
    found = []
    for branch in tree if isinstance(tree, (list, tuple)) else (tree,):
        if type(branch) in PLAIN:
            found.append(branch)
        elif branch is not None:
            found += leaves(branch) if isinstance(branch, (list, tuple)) else [branch]
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, (list, tuple)):
        return [map_leaves(function, branch) for branch in tree]
    return None if tree is None else function(tree)


def labelled(names: Iterable[str], given: Named) -> dict[str, Tensor]:
    """Each of those arguments' arrays, by what an error calls it."""
    found = {}
    for name in names:
        if type(value := given[name]) in PLAIN:
            found[name] = value
        elif value is not None:
            found |= {f"{name}[{i}]": x for i, x in enumerate(value) if x is not None}
    return found


def wrapped(array: Any) -> bool:
    return type(array) not in PLAIN and type(array).__name__ in _WRAPPERS


def dispatchable(array: Any) -> bool:
    """Whether an operator can take it."""
    if type(array) in PLAIN or wrapped(array):
        return True
    return isinstance(array, Tensor) and type(array).__torch_dispatch__ is Tensor.__torch_dispatch__


def not_an_array(name: str, value: Any) -> TypeError:
    wanted = "a plain torch tensor or a NumPy or CuPy array"
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def as_tensors(kinds: Mapping[str, Any], given: Named) -> Named:
    """The arguments, with torch's tensors as they are and views of other arrays where possible."""
    lead = next(iter(kinds))
    library, tensors = _library(lead, given[lead]), dict(given)
    for name in (*kinds, "out"):
        value = given[name]
        if library == "torch" and type(value) in PLAIN:
            continue
        if value is None and (name == "out" or not kinds[name].required):
            continue
        if isinstance(value, (list, tuple)) and (name == "out" or kinds[name].many):
            tensors[name] = [_convert(name, x, kinds, library, tensors) for x in value]
        else:
            tensors[name] = _convert(name, value, kinds, library, tensors)
    return tensors


def _convert(name: str, array: Any, kinds: Mapping[str, Any], library: str, so_far: Named) -> Any:
    if dispatchable(array) and library == "torch":
        return array
    if array is None and (name == "out" or not kinds[name].required):
        return None
    lead = next(iter(kinds))
    if isinstance(array, numbers.Real) and name in kinds and kinds[name].scale:
        return torch.full((), float(array), dtype=torch.float32, device=so_far[lead].device)
    if (found := _library(name, array)) != library:
        raise TypeError(f"{lead} is a {library} array but {name} is a {found} array; use one kind")
    if array.dtype.kind not in "fc" and not (name in kinds and kinds[name].integers):
        raise TypeError(f"{name} has dtype {array.dtype}, but must be floating-point or complex")
    return _as_tensor(name, array, library)


def made_plain(names: Iterable[str], given: Named) -> Named:
    """Those arguments and `out`, as tensors whose memory a kernel can take at face value."""
    plain = {name: map_leaves(lambda x: _bare(x).resolve_neg(), given[name]) for name in names}
    return plain | {"out": map_leaves(_bare, given["out"])}


def _bare(tensor: Tensor) -> Tensor:
    return tensor.detach().as_subclass(Tensor)


def view(name: str, array: Any) -> Tensor:
    """A tensor on the array's own memory, whatever its dtype."""
    if _library(name, array) == "torch":
        if wrapped(array) or array.is_neg() or array.is_conj():
            raise ValueError(f"{name} must hold its values in its own memory, as a clone does")
        return _bare(array)
    if not (_viewable(array) and getattr(array.flags, "writeable", True)):
        raise ValueError(f"{name} must be contiguous, writable and in the machine's byte order")
    return torch.from_dlpack(array)


def stream_of(array: Any, name: str = "a") -> AbstractContextManager[Any]:
    """Makes the current stream of the array's library torch's."""
    cupy = _library(name, array) == "CuPy"
    return _cupy_stream(torch.device("cuda", array.device.id)) if cupy else nullcontext()


def given_back(result: Tensor, like: Any, out: Any) -> Any:
    """The result as a NumPy or CuPy array, as `like` is; or in `out`, if it isn't there yet."""
    library = _library("a", like)
    if out is not None:
        if not _viewable(out):
            out[...] = result.numpy()
        return out
    if result.dtype == torch.bfloat16:
        raise TypeError(f"out_dtype is bfloat16, which {library} doesn't have")
    return result.numpy() if library == "NumPy" else _cupy().from_dlpack(_InOrder(result))


def _library(name: str, array: Any) -> str:
    if dispatchable(array):
        return "torch"
    if np.ma.is_masked(array):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; fill it first")
    if isinstance(array, np.ndarray):
        return "NumPy"
    if type(array).__module__.startswith("cupy") and isinstance(array, _cupy().ndarray):
        return "CuPy"
    raise not_an_array(name, array)


def _viewable(array: Any) -> bool:
    """Whether torch can view the array's memory."""
    whole_steps = all(s >= 0 and s % array.itemsize == 0 for s in array.strides)
    return whole_steps and array.dtype.isnative and getattr(array.flags, "aligned", True)


def _as_tensor(name: str, array: Any, library: str) -> Tensor:
    if library == "CuPy":
        if name == "out" and not _viewable(array):
            raise ValueError(f"out has strides {array.strides}; a CuPy out can't run backwards")
        with stream_of(array):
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
