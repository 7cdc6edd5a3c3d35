"""`alpha * a @ b + bias` on one rank, of which every operation has at least one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distmm.core import checks, scales, shapes
from distmm.core.arguments import not_a_number
from distmm.core.arrays import leaves
from distmm.core.operation import Given
from distmm.core.shapes import Folding, Shape
from distmm.core.weights import each_weight
from distmm.core.writer import params_of
from distmm.kernels.call import FP8, GATED, MatmulCall, default_out_dtype, dtype_name
from distmm.kernels.quantize import quantized
from distmm.kernels.spec import Bound
from distmm.kernels.weights import Weight


def check_types(given: Given) -> dict[str, Any]:
    """Returns the fields of the product's `MatmulCall` that depend on no shape."""
    a, alpha, weights = given["a"], given["alpha"], each_weight(given)
    dtype = weights[0]["b"].dtype
    for weight in weights:
        checks.check_operands(a, weight["b"])
        if weight["b"].dtype != dtype:
            found = " and ".join(dtype_name(b.dtype) for b in given["b"])
            raise TypeError(f"b's gate and up must have one dtype, but have {found}")
    if isinstance(alpha, complex) and not dtype.is_complex:
        raise not_a_number("alpha", alpha)
    out = checks.check_dtype("out_dtype", given["out_dtype"], dtype, default_out_dtype(a.dtype))
    biased = any(weight["bias"] is not None for weight in weights)
    types = {
        "dtype": dtype,
        "out_dtype": out,
        "device": a.device,
        "alpha": alpha,
        "has_bias": biased,
    }
    if activation := given.get("activation"):
        if dtype.is_complex:
            raise TypeError(
                f"a has dtype {dtype_name(dtype)}, but an activation takes real numbers"
            )
        types["activation"] = activation
    return types


class Product:
    """Checks one's shapes. `a` is the shape that it is to have, if not that of the array given.

    A gated activation's two weights count as one, side by side.
    """

    def __init__(self, given: Given, types: dict[str, Any], a: Shape | None = None) -> None:
        self.types, self.out_dtype = types, types["out_dtype"]
        weights = [given] if isinstance(given["b"], Tensor) else each_weight(given)
        self.a, self.b = a or tuple(given["a"].shape), tuple(weights[0]["b"].shape)
        self.shape = self.result_shape = shapes.product_shape(self.a, self.b)
        n, halved = self.shape[-1], len(weights) == 1 and types.get("activation") in GATED
        if len(weights) == 2:
            if (other := tuple(weights[1]["b"].shape)) != self.b:
                raise ValueError(
                    f"b's gate and up differ in shape: {list(self.b)} and {list(other)}"
                )
            self.shape = (*self.shape[:-1], 2 * n)
        elif halved:
            if n % 2:
                raise ValueError(f"b has {n} columns, but {types['activation']} takes two halves")
            self.result_shape = (*self.shape[:-1], n // 2)
        if types["dtype"] == FP8 or given["scale_a"] is not None or given["scale_b"] is not None:
            self.types = types | {"block_scales": scales.check_scales(weights, halved)}
        for weight in weights:
            checks.check_bias(weight["bias"], n, self.out_dtype)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.a[-1]

    def fold(self) -> Folding:
        return shapes.fold_local(self.a, self.b, self.shape)

    def fields(self, folding: Folding) -> dict[str, Any]:
        """Those of a `MatmulCall` that it settles."""
        return dict(self.types, batch=folding.batch, m=folding.m, n=self.shape[-1], k=self.a[-1])


class WeightForms:
    """Gives a weight, its bias and its scales the forms that docs/kernels.md promises."""

    def __init__(self, call: MatmulCall, fold: Callable[[Tensor], Tensor] | None = None) -> None:
        self._fold_b, self._dtype, self._scaled = fold, call.out_dtype, call.dtype == FP8
        self._blocks, self._gated = call.block_scales, call.gated

    def of(self, b: Any, bias: Any, scale: Any) -> tuple[Any, Any, Any]:
        if not self._gated:
            return self._formed(b, bias, scale)
        pairs, biases, factors = zip(*map(self._formed, *self._halves(b, bias, scale)), strict=True)
        return pairs, None if biases[0] is None else biases, factors

    def _formed(self, b: Tensor, bias: Any, scale: Any) -> tuple[Tensor, Any, Any]:
        if self._scaled:
            scale = scales.for_weight(scale, b, self._blocks)
            scale = self._fold_b(scale) if self._fold_b else scale
        b = self._fold_b(b) if self._fold_b else b
        return b, bias if bias is None else dense(bias, self._dtype), scale

    def _halves(self, b: Any, bias: Any, scale: Any) -> tuple[Any, Any, Any]:
        """The two weights of a gated activation, their biases and their scales."""
        if isinstance(b, Tensor):
            biases = (None, None) if bias is None else bias.tensor_split(2, -1)
            return b.tensor_split(2, -1), biases, scales.halves(scale, b.shape[-1], self._blocks)
        present = leaves(bias)
        biases = [torch.zeros_like(*present) if x is None else x for x in bias] if present else None
        return b, biases or (None, None), scale or (None, None)


class Feeder(WeightForms):
    """Hands a kernel all of its tensors in those forms."""

    def __init__(self, call: MatmulCall, folding: Folding, kernel: Bound) -> None:
        self._flat, self._accumulates = len(folding.product) == 2, call.accumulate
        super().__init__(call, None if self._flat else folding.fold_b)
        # Python calls a method faster than an object.
        self.kernel, self._folding = kernel.__call__, folding  # type: ignore[operator]
        self._own_scales = getattr(call, "_scales_travel", False)
        # Whether the kernel can take `a`, `b` and a new result as they are.
        self.direct = self._flat and not (self._scaled or call.has_bias or call.writer)

    def launch(self, given: Given, results: list[Tensor]) -> None:
        if self.direct and (given["out"] is None or writable(results[0])):
            self.kernel(given["a"], given["b"], None, results[0])
        else:
            self.feed(given, results[0])

    def feed(self, given: Given, out: Tensor, **named: Any) -> None:
        a, scale, (b, bias, target, scale_b) = given["a"], given["scale_a"], self.weight(given, out)
        if self._scaled:
            if a.dtype != FP8:
                a, scale = quantized(a)
            rows = (a.shape if self._own_scales else self._folding.a)[:-1]
            blocks = scales.blocks_in(a.shape[-1]) if self._blocks else 1
            scale = scales.for_rows(scale, (*rows, blocks), a.device)
            named["scale_a"] = scale if self._flat else self._folding.fold_a(scale)
            named["scale_b"] = scale_b
        if (writer := given.get("writer")) is not None:
            named["params"] = params_of(writer, a.device)
        if "kept" in named:
            named["kept"] = self.fold(named["kept"])
        self.kernel(a if self._flat else self._folding.fold_a(a), b, bias, target, **named)
        if target is not out:
            self.write_back(out, target)

    def weight(self, given: Given, out: Tensor) -> Weight:
        """All that `feed` would hand over but `a` and its scales. `write_back` must follow."""
        b, bias, scale = self.of(given["b"], given["bias"], given["scale_b"])
        return Weight(b, bias, self.target_for(out), scale)

    def fold(self, result: Tensor) -> Tensor:
        return result if self._flat else self._folding.fold_result(result)

    def target_for(self, out: Tensor) -> Tensor:
        """What the kernel is to fill: `out`, a view of it, or a stand-in for `write_back`."""
        folded = self.fold(out)
        if writable(folded):
            return folded
        stand_in = folded.new_empty(folded.shape)
        return stand_in.copy_(folded) if self._accumulates else stand_in

    def write_back(self, out: Tensor, target: Tensor) -> None:
        if target is not out and target.data_ptr() != out.data_ptr():
            self._folding.unfold_into(out, target)


def writable(out: Tensor) -> bool:
    return out.stride()[-1] == 1 and not (out.is_neg() or out.is_conj())


def dense(vector: Tensor, dtype: torch.dtype) -> Tensor:
    if vector.dtype is dtype and vector.is_contiguous() and not vector.is_conj():
        return vector
    return vector.new_empty(vector.shape, dtype=dtype).copy_(vector)
