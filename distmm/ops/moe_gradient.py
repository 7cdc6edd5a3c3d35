"""The backward pass of `moe` and `moe_all_reduce`, which is one call of a private operation."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmm.core.arguments import Arguments, Array, Option
from distmm.core.operation import Given, Result
from distmm.kernels.call import accumulator
from distmm.ops.gradients import transposed
from distmm.ops.moe_layer import Layer
from distmm.torch_ops import operators
from distmm.torch_ops.autograd import Gradient

_OF_EXPERTS = ("w_in", "w_out", "bias_in", "bias_out")
_SAVED = ("x", "expert_ids", "expert_weights", *_OF_EXPERTS)
_FLAGS = Option("bool[]", lambda name, value: tuple(value), freeze=tuple)
_MORE: Arguments = {"arriving": Array(required=True), "wanted": _FLAGS, "transposed": _FLAGS}


class OfLayer(Gradient):
    """It keeps only the call's arguments."""

    zeros = True
    backward: ClassVar[type[Layer]]

    def __init__(self, given: Given, results: list[Tensor]) -> None:
        names = given.keys() & {"activation", "max_tokens", "first_expert"}
        self._options = {name: given[name] for name in sorted(names)}
        if given.get("group") is not None:
            self._options["group_name"] = given["group"]

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        return [given[name] for name in _SAVED]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        if torch.is_grad_enabled():
            raise NotImplementedError("create_graph is set, but experts have no second derivatives")
        given = dict(zip(_SAVED, saved, strict=True))
        layouts = [transposed(given[name]) for name in _OF_EXPERTS[:2]]
        results = getattr(torch.ops.distmm, self.backward.name + self.backward.suffix)(
            **given,
            **self._options,
            scale_in=None,
            scale_out=None,
            arriving=arriving[0],
            wanted=[bool(needs[name]) for name in _OF_EXPERTS],
            transposed=layouts,
        )
        names, swaps = ("x", "expert_weights", *_OF_EXPERTS), (False, False, *layouts, False, False)
        return {
            name: (result.mT if swap else result).to(given[name].dtype)
            for name, result, swap in zip(names, results, swaps, strict=True)
            if needs[name]
        }


class _Backward(Layer):
    """It gives every gradient, with an empty tensor for one of the experts' that isn't wanted."""

    returns = "Tensor[]"
    gradient = OfLayer  # which `OfLayer` never lets autograd reach

    def check_shapes(self, given: Given) -> None:
        super().check_shapes(given)
        wanted, layouts = tuple(given["wanted"]), tuple(given["transposed"])
        self._sizes |= {"wanted": wanted, "transposed": layouts}
        dtype, picks = given["x"].dtype, tuple(given["expert_ids"].shape)
        self.results.append(Result(picks, accumulator(dtype)))
        for name, wants, swap in zip(_OF_EXPERTS, wanted, (*layouts, False, False), strict=True):
            like = given[name].mT if swap else given[name]
            self.results.append(Result(tuple(like.shape) if wants else (0,), dtype))
        # The first product again, then both for the tokens, and each for its own weight.
        rows = 2 * picks[0] * picks[1] * given["x"].shape[1]
        first, last = given["w_in"].shape[2], given["w_out"].shape[1]
        flops = rows * (first * (2 + wanted[0]) + last * (1 + wanted[1]))
        self.products = [self.products[0]._replace(flops=flops)]

    def _gradients(self, results: list[Tensor]) -> list[Any]:
        shaped = (x if x.ndim == 3 else x[:, None] for x in results[1:])
        pairs = zip(shaped, self._sizes["wanted"], strict=True)
        return [results[0], *(x if wants else None for x, wants in pairs)]


def gradient_of(name: str, suffix: str, arguments: Arguments) -> type[Gradient]:
    """Defines the backward operator for a forward one."""
    members = {"name": f"{name}_backward", "suffix": suffix, "arguments": arguments | _MORE}
    backward: Any = type("Backward", (_Backward,), members)
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(x, kind) for x in backward.arguments if x != "group"]
    optional = [inspect.Parameter(x, kind, default=None) for x in ("group", "out")]
    backward.complete(inspect.Signature([*parameters, *optional]))
    operators.define(backward)
    return type("OfLayer", (OfLayer,), {"backward": backward})
