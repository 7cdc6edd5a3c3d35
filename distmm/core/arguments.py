"""The kinds of argument that operations take, each with the check that it gets by itself."""

import math
import numbers
import operator
from collections.abc import Callable, Hashable
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

from distmm.core.writer import code_of

_REAL = (float, numbers.Real, torch.SymInt, torch.SymFloat)
_WHOLE: Any = (int, torch.SymInt)


class Array(NamedTuple):
    required: bool = False
    many: bool = False  # it may be a list, and the operator takes only a list
    scale: bool = False  # a number may stand for it
    integers: bool = False

    @property
    def schema(self) -> str:
        return "Tensor" + "[]" * self.many + "?" * (not self.required)


class Option(NamedTuple):
    schema: str  # its type in the operator, if the operator takes it
    convert: Callable[[str, Any], Any]  # checks the value of that name, and returns its usual form
    usual: tuple[type, ...] = ()  # the types whose every value is valid as it is
    freeze: Callable[[Any], Hashable] | None = None  # for a plan's key, if the value can change


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def whole_number(name: str, value: Any) -> Any:
    """`index` would fix a symbolic size at its present value. Dynamo shows one as an int."""
    if (value := value if type(value) in _WHOLE else _integer(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    if value >= 2**63:
        raise ValueError(f"{name} must fit in int64, but is {value}")
    return value


def _counts(name: str, value: Any) -> tuple[int, ...]:
    try:  # `index` would fix a symbolic size at its present value
        return tuple([x if isinstance(x, _WHOLE) else operator.index(x) for x in value])
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {value!r}") from None


def _number(name: str, value: Any) -> float | complex:
    if isinstance(value, _REAL):
        return float(value)
    if isinstance(value, numbers.Complex):
        return complex(value)
    raise not_a_number(name, value)


def not_a_number(name: str, value: Any) -> TypeError:
    wanted = "a real number, or a complex one for complex operands"
    return TypeError(f"{name} must be {wanted}, not {value!r}")


def _not_negative(name: str, value: Any) -> float:
    if not isinstance(value, _REAL):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)


def _dtype(name: str, value: Any) -> Any:
    try:
        return torch.from_numpy(np.empty(0, np.dtype(value))).dtype
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a torch or NumPy dtype, not {value!r}") from None


def one_of(*choices: str) -> Option:
    wanted = " or ".join(f'"{choice}"' for choice in choices)

    def convert(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be {wanted}, not {value!r}")
        return value

    return Option("str", convert)


INTEGER = Option("int", _integer, (int,))
COUNTS = Option("SymInt[]?", _counts, (NoneType,), tuple)
NUMBER = Option("Scalar", _number, (float,))
NOT_NEGATIVE = Option("float", _not_negative)
DTYPE = Option("ScalarType?", _dtype, (NoneType, torch.dtype))
FLAG = Option("bool", lambda name, value: bool(value), (bool,))
WRITER = Option("", lambda name, value: value, (NoneType,), code_of)
# It picks a variant of the operation, which has an operator of its own.
CHOICE = Option("", lambda name, value: value, (NoneType, bool))
SWITCH = FLAG._replace(schema="")
GROUP = None  # the operator takes its name, as `group_name`

Arguments = dict[str, Array | Option | None]

OPERANDS: Arguments = {"a": Array(required=True), "b": Array(required=True)}
EPILOGUE: Arguments = {"alpha": NUMBER, "bias": Array(), "out_dtype": DTYPE}
SCALES: Arguments = {"scale_a": Array(scale=True), "scale_b": Array(scale=True)}
# In place of three of those, where `b` may be a list.
LISTS: Arguments = {
    "b": Array(required=True, many=True),
    "bias": Array(many=True),
    "scale_b": Array(many=True, scale=True),
}
