"""Calls whose `b` may be a list: of several weights, or of a gated activation's two."""

from typing import Any

from distmm.core import arrays
from distmm.kernels.call import FP8, GATED

Given = dict[str, Any]
OF_A_WEIGHT = ("b", "bias", "scale_b")


def is_gated(given: Given) -> bool:
    return isinstance(name := given.get("activation"), str) and name in GATED


def each_weight(given: Given, names: tuple[str, ...] = OF_A_WEIGHT) -> list[Given]:
    """The arguments as they would be with each `b` alone."""
    b, several = given["b"], isinstance(given["b"], (list, tuple))
    if several and not b:
        raise ValueError("b is an empty list, but must hold at least one weight")
    weights = [given.copy() for _ in b] if several else [given]
    for name in names:
        if (value := given[name]) is None:
            continue
        if isinstance(value, (list, tuple)) != several:
            raise TypeError(f"{name} must be a list exactly if b is one")
        if several and len(value) != len(b):
            raise ValueError(f"{name} has {len(value)} entries, but b has {len(b)}")
        for i, entry in enumerate(value if several else ()):
            absent = name == "scale_b" and _takes_no_scale(b[i]) and _is_placeholder(entry)
            weights[i][name] = None if absent else entry
    return weights


def each_product(given: Given) -> list[Given]:
    """The same, but a gated activation's two weights stay together."""
    weights = each_weight(given)
    return [given] if len(weights) == 2 and is_gated(given) else weights


def only_product(given: Given) -> Given:
    one, *others = each_product(given)
    if others:
        raise ValueError("b must be one weight, or [gate, up] with a gated activation")
    return one


def as_lists(given: Given, experts: bool = False) -> Given:
    """For an operator. Each list is whole or absent, since autograd can't follow one with None."""
    weights = each_weight(given)
    changes: Given = {"b": [weight["b"] for weight in weights], "bias": None, "scale_b": None}
    for name, value in (("bias", 0), ("scale_b", 1)):
        if given[name] is not None and (present := arrays.leaves(given[name])):
            changes[name] = [weight[name] for weight in weights]
            for i, b in enumerate(changes["b"]):
                if changes[name][i] is None:
                    empty = name == "scale_b" and _takes_no_scale(b)
                    shape = (0,) if empty else b.shape[:experts] + b.shape[-1:]
                    changes[name][i] = present[0].new_full(shape, value)
    return given | changes


def _takes_no_scale(b: Any) -> bool:
    return getattr(b, "dtype", FP8) is not FP8


def _is_placeholder(scale: Any) -> bool:
    return getattr(scale, "shape", None) == (0,)
