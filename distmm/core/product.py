"""`alpha * a @ b + bias` on one rank, of which every operation has at least one."""

import math
from typing import Any

import torch
from torch import Tensor

from distmm.core import checks, shapes
from distmm.core.arguments import not_a_number
from distmm.core.operation import Given
from distmm.core.shapes import Folding, Shape
from distmm.core.writer import params_of
from distmm.kernels.call import FP8, MatmulCall, default_out_dtype
from distmm.kernels.spec import Bound
from distmm.kernels.weights import Weight


def check_types(given: Given) -> dict[str, Any]:
    """Returns the fields of the product's `MatmulCall` that depend on no shape."""
    a, alpha = given["a"], given["alpha"]
    checks.check_operands(a, given["b"])
    if isinstance(alpha, complex) and not a.dtype.is_complex:
        raise not_a_number("alpha", alpha)
    out = checks.check_dtype("out_dtype", given["out_dtype"], a.dtype, default_out_dtype(a.dtype))
    dtypes = {"dtype": a.dtype, "out_dtype": out}
    return dict(dtypes, device=a.device, alpha=alpha, has_bias=given["bias"] is not None)


class Product:
    """Checks one's shapes. `a` is the shape that it is to have, if not that of the array given."""

    def __init__(self, given: Given, types: dict[str, Any], a: Shape | None = None) -> None:
        self.types, self.out_dtype = types, types["out_dtype"]
        self.a, self.b = a or tuple(given["a"].shape), tuple(given["b"].shape)
        self.shape = shapes.product_shape(self.a, self.b)
        if given["scale_a"] is not None or given["scale_b"] is not None:
            checks.check_scales(given["a"], given["b"], given["scale_a"], given["scale_b"])
        checks.check_bias(given["bias"], self.shape[-1], self.out_dtype)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.a[-1]

    def fold(self) -> Folding:
        return shapes.fold_local(self.a, self.b, self.shape)

    def fields(self, folding: Folding) -> dict[str, Any]:
        """Those of a `MatmulCall` that it settles."""
        return dict(self.types, batch=folding.batch, m=folding.m, n=self.shape[-1], k=self.a[-1])


class Feeder:
    """Hands a kernel its tensors in the forms that docs/kernels.md promises."""

    def __init__(self, call: MatmulCall, folding: Folding, kernel: Bound) -> None:
        # Python calls a method faster than an object.
        self.kernel, self._folding, self._dtype = kernel.__call__, folding, call.out_dtype  # type: ignore[operator]
        self._flat, self._scaled = len(folding.product) == 2, call.dtype == FP8
        # Whether the kernel can take `a`, `b` and a new result as they are.
        self.direct = self._flat and not (self._scaled or call.has_bias or call.writer)

    def launch(self, given: Given, results: list[Tensor]) -> None:
        if self.direct and (given["out"] is None or _writable(results[0])):
            self.kernel(given["a"], given["b"], None, results[0])
        else:
            self.feed(given, results[0])

    def feed(self, given: Given, out: Tensor, **named: Any) -> None:
        folding, a, b, bias = self._folding, given["a"], given["b"], given["bias"]
        if self._scaled:
            named["scale_a"], named["scale_b"] = folding.fold_scales(given)
        if (writer := given.get("writer")) is not None:
            named["params"] = params_of(writer, a.device)
        if not self._flat:
            a, b = folding.fold_a(a), folding.fold_b(b)
        target = self.target_for(out)
        self.kernel(a, b, bias if bias is None else dense(bias, self._dtype), target, **named)
        if target is not out:
            self.write_back(out, target)

    def weight(self, given: Given, out: Tensor) -> Weight:
        """All that `feed` would hand over but `a` and its scales. `write_back` must follow."""
        folding, b, bias = self._folding, given["b"], given["bias"]
        return Weight(
            b if self._flat else folding.fold_b(b),
            bias if bias is None else dense(bias, self._dtype),
            self.target_for(out),
            folding.fold_scales(given)[1] if self._scaled else None,
        )

    def fold(self, result: Tensor) -> Tensor:
        return result if self._flat else self._folding.fold_result(result)

    def target_for(self, out: Tensor) -> Tensor:
        """What the kernel is to fill: `out`, a view of it, or a stand-in for `write_back`."""
        folded = self.fold(out)
        return folded if _writable(folded) else folded.new_empty(folded.shape)

    def write_back(self, out: Tensor, target: Tensor) -> None:
        if target is not out and target.data_ptr() != out.data_ptr():
            self._folding.unfold_into(out, target)


def _writable(out: Tensor) -> bool:
    return out.stride()[-1] == 1 and not (out.is_neg() or out.is_conj())


def dense(vector: Tensor, dtype: torch.dtype) -> Tensor:
    if vector.dtype is dtype and vector.stride()[0] == 1 and not vector.is_conj():
        return vector
    return vector.new_empty(vector.shape, dtype=dtype).copy_(vector)
