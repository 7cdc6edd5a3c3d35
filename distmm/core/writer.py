"""`Writer`."""

import hashlib
import json
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from distmm.core import arrays
from distmm.jit.sources import flatten, without_paths
from distmm.kernels.call import WriterCode

_TYPE_NAME = re.compile(r"[A-Za-z_:][\w:<>, +\-]*", re.ASCII)


class Writer:
    """An output writer of your own, for an operation's `writer=`. docs/writers.md is the guide.

    Args:
        header: The C++ file that defines it. It is read now, with the files that it includes.
        type_name: The struct, or a template that takes the result's element type. For
            `matmul_reduce_scatter` it is a template that takes the reduction.
        params: A value for each member of its `Params`, by name: an array or None for a pointer,
            else a number. Each call reads the dict `self.params`; new values compile nothing.
        narrowing: How many of the product's columns make one of the result's, which is the factor
            that the writer gives `NarrowStore`.
    """

    def __init__(
        self,
        header: str | os.PathLike[str],
        type_name: str,
        params: Mapping[str, Any] | None = None,
        *,
        narrowing: int = 1,
    ) -> None:
        if not isinstance(header, (str, os.PathLike)):
            raise TypeError(f"header must be a path, not {header!r}")
        if not isinstance(type_name, str):
            raise TypeError(f"type_name must be a string, not {type_name!r}")
        if not _TYPE_NAME.fullmatch(type_name):
            raise ValueError(f"type_name is {type_name!r}, which is not the name of a C++ type")
        if not isinstance(params, Mapping | None):
            raise TypeError(
                f"params must map the members of {type_name}::Params to their values, "
                f"but is a {type(params).__name__}"
            )
        if type(narrowing) is not int or narrowing not in (1, 2, 4):
            raise ValueError(f"narrowing must be 1, 2 or 4, not {narrowing!r}")
        try:
            path = Path(header).resolve()
            self._code = WriterCode(path, type_name, flatten(path), narrowing=narrowing)
        except OSError as error:
            raise ValueError(f"header must be a file that can be read: {error}") from None
        # For an operator, which can take text but no object.
        self._packed = json.dumps([str(path), type_name, self._code.text, narrowing])
        self.params = dict(params or {})

    def with_params(self, **values: Any) -> "Writer":
        """A copy that has these values in its own `params`. It reads no file."""
        return _made(self._code, self._packed, self.params | values)

    def __repr__(self) -> str:
        return f"Writer({str(self._code.header)!r}, {self._code.type_name!r}, {self.params!r})"


def _made(code: WriterCode, packed: str, params: dict[str, Any]) -> Writer:
    writer = object.__new__(Writer)
    writer._code, writer._packed, writer.params = code, packed, params
    return writer


def unpacked(packed: str, params: dict[str, Any]) -> Writer:
    return _made(_unpacked_code(packed, tuple(params)), packed, params)


@lru_cache(256)
def _unpacked_code(packed: str, members: tuple[str, ...]) -> WriterCode:
    header, type_name, text, narrowing = json.loads(packed)
    for name in members:
        _check_name(name)
    return WriterCode(Path(header), type_name, text, members, narrowing)


def code_of(writer: Writer | None) -> WriterCode | None:
    if writer is None:
        return None
    if not isinstance(writer, Writer):
        raise TypeError(f"writer must be a distmm.Writer, not {type(writer).__name__}")
    names = tuple(writer.params)
    if names != writer._code.members:
        for name in names:
            _check_name(name)
        writer._code = replace(writer._code, members=names)
    return writer._code


@lru_cache(256)
def identity_of(code: WriterCode) -> str:
    """What the ranks must agree on. Each may keep the same files in another folder."""
    digest = hashlib.sha256(without_paths(code.text).encode(errors="replace")).hexdigest()
    return f"{code.type_name} ({digest[:16]})"


def narrowed(shape: tuple[int, ...], code: WriterCode | None) -> tuple[int, ...]:
    """The result's shape, for a product of that one."""
    if code is None or code.narrowing == 1:
        return shape
    if shape[-1] % code.narrowing:
        raise ValueError(
            f"b has {shape[-1]} columns, but the writer's narrowing takes them in groups of "
            f"{code.narrowing}"
        )
    return (*shape[:-1], shape[-1] // code.narrowing)


def params_of(writer: Writer, device: torch.device) -> dict[str, Any]:
    """Its values, with tensors for its arrays."""
    return {name: _value(name, value, device) for name, value in writer.params.items()}


def _check_name(name: Any) -> None:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"params has the key {name!r}, which is not the name of a C++ member")
    if name == "bias":
        raise ValueError("params can't hold 'bias'; pass it to matmul, which fills that member")


def _value(name: str, value: Any, device: torch.device) -> Any:
    if value is None or isinstance(value, numbers.Real):
        return value
    tensor = arrays.view(f"params[{name!r}]", value)
    if tensor.device != device:
        raise ValueError(f"params[{name!r}] is on {tensor.device}, but a is on {device}")
    if not tensor.is_contiguous():
        raise ValueError(f"params[{name!r}] must be contiguous: the writer gets only its address")
    return tensor
