"""The residual and the norm that may follow a reduction."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.core import checks
from distmm.core.arguments import CHOICE, NOT_NEGATIVE, Arguments, Array, one_of
from distmm.core.operation import Given, Launch, Operation, Result
from distmm.core.product import Feeder, Product, dense
from distmm.core.scales import blocks_in
from distmm.kernels.call import FP8, Norm, ReduceScatterCall, accumulator, dtype_name
from distmm.kernels.spec import Bound
from distmm.ops.gradients import dtype_of, over_rows
from distmm.ops.reduction import OfReduction, Reduction

NORM: Arguments = {
    "weight": Array(required=True),
    "norm": one_of("rms", "layer"),
    "eps": NOT_NEGATIVE,
    "residual": Array(),
    "norm_bias": Array(),
    "quantize": CHOICE,
}


class OfNormed(OfReduction):
    def __init__(self, given: Given, results: list[Tensor]) -> None:
        super().__init__(given, results)
        self._centred, self._eps = given["norm"] == "layer", given["eps"]
        self._dtypes = dtype_of(given["norm_bias"]), dtype_of(given["residual"])
        self.has_second_derivative = False

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        return [*super().saved(given, results), results[1], given["weight"]]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        (*operands, h, weight), (of_y, of_h) = saved, arriving
        found, (bias_dtype, residual_dtype) = {}, self._dtypes
        if of_y is not None:
            x, of_y = h.to(accumulator(self.dtype)), of_y.to(accumulator(self.dtype))
            x = x - x.mean(-1, keepdim=True) if self._centred else x
            scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + self._eps)
            unit, of_unit = x * scale, of_y * weight
            if needs["weight"]:
                found["weight"] = over_rows(of_y * unit, weight.dtype)
            if needs["norm_bias"]:
                found["norm_bias"] = over_rows(of_y, bias_dtype)
            of_x = of_unit - unit * (of_unit * unit).mean(-1, keepdim=True)
            of_x = of_x - of_unit.mean(-1, keepdim=True) if self._centred else of_x
            of_h = (of_x * scale if of_h is None else torch.addcmul(of_h, of_x, scale)).to(h.dtype)
        if needs["residual"] and of_h is not None:
            found["residual"] = of_h.to(residual_dtype)
        return found | super().__call__(needs, operands, of_h)


class Normed(Reduction):
    returns = "(Tensor, Tensor)"
    quantizes = False

    def check_options(self, given: Given) -> None:
        super().check_options(given)
        operands, dtype = self.types["dtype"], self.types["out_dtype"]
        wide = accumulator(operands)
        if dtype.is_complex:
            raise TypeError(f"a has dtype {dtype_name(operands)}, but a norm takes real numbers")
        for name, widest in (("residual", dtype), ("weight", wide), ("norm_bias", wide)):
            if given[name] is not None and not checks.holds(widest, given[name].dtype):
                raise TypeError(
                    f"{name} has dtype {dtype_name(given[name].dtype)}, but must have one whose "
                    f"values {dtype_name(widest)} holds; convert it"
                )
        narrow = given["weight"].dtype == dtype and dtype_of(given["norm_bias"]) in (None, dtype)
        self._weights_dtype = dtype if narrow else wide
        self.types["norm"] = norm = Norm(given["norm"], given["eps"], self.quantizes)
        present = ", ".join(name for name in ("residual", "norm_bias") if given[name] is not None)
        agreed = {"norm": f"{norm.kind} {norm.eps:g}", "given": present or None}
        agreed["quantize"] = "set" if self.quantizes else None
        self.agreed = faults.extend(self.agreed, **agreed)

    def check_shapes(self, given: Given) -> None:
        self.products = [product := Product(given, self.types)]
        shape, dtype = self.share(given, product.shape), product.out_dtype
        for name, wanted in (
            ("residual", shape),
            ("weight", shape[-1:]),
            ("norm_bias", shape[-1:]),
        ):
            if (x := given[name]) is not None and x.shape != wanted:
                raise ValueError(f"{name} must have shape {list(wanted)}, but has {list(x.shape)}")
        self.results = [Result(shape, dtype, "y"), Result(shape, dtype, "h", "residual")]
        if self.quantizes:
            self.results[0] = Result(shape, FP8, "y")
            self.results.append(
                Result((*shape[:-1], blocks_in(shape[-1])), torch.float32, "scales")
            )

    def bind(self, call: ReduceScatterCall, *kernels: Bound) -> Launch:
        feeder, dtype = Feeder(call, self.folding, *kernels), self._weights_dtype

        def launch(given: Given, results: list[Tensor]) -> None:
            (y, h, *scales), added, shift = results, given["residual"], given["norm_bias"]
            weight = dense(given["weight"], dtype)
            shift = shift if shift is None else dense(shift, dtype)
            if added is not None:
                added = feeder.fold(added if added.dtype is h.dtype else added.to(h.dtype))
            if feeder.direct and given["out"] is None and not scales:
                a, b, kernel = given["a"], given["b"], feeder.kernel
                kernel(a, b, None, h, normed=y, residual=added, weight=weight, norm_bias=shift)
            else:
                outs = dict(zip(("normed", "normed_scales"), (y, *scales), strict=False))
                targets = {name: feeder.target_for(out) for name, out in outs.items()}
                feeder.feed(given, h, residual=added, weight=weight, norm_bias=shift, **targets)
                for name, out in outs.items():
                    feeder.write_back(out, targets[name])

        return launch

    def smaller(self, given: Given) -> Iterator[Given]:
        return super().smaller(given | {"residual": None})

    @classmethod
    def resolve(cls, given: Given) -> type[Operation]:
        if not given["quantize"]:
            return cls
        if not isinstance(given["a"], Tensor):
            raise TypeError("quantize needs torch tensors, since NumPy and CuPy have no FP8")
        if given["out"] is not None:
            y, h = cls.outs(given)
            if y is not None and not (isinstance(y, (list, tuple)) and len(y) == 2):
                raise TypeError("with quantize, out must be ((q, scales), h)")
            q, scales = y or (None, None)
            given["out"] = [q, h, scales]
        return cls.variants[0]

    @classmethod
    def outs(cls, given: Given) -> list[Any]:
        out = given["out"]
        if not (isinstance(out, (list, tuple)) and len(out) == 2):
            raise TypeError(f"out must be a pair (y, h), not {type(out).__name__}")
        return list(out)

    @classmethod
    def pack(cls, given: Given, results: list[Any]) -> Any:
        return tuple(results)

    @classmethod
    def narrowed(cls, given: Given, dtype: torch.dtype) -> Given:
        residual, wire_dtype = given["residual"], given["wire_dtype"]
        if given["out_dtype"] is None and residual is not None and residual.dtype != dtype:
            # The sum is promoted, as in `a @ b + residual`, but the partials stay narrow.
            wire_dtype = dtype if wire_dtype is None else wire_dtype
            given = given | {"out_dtype": torch.float32, "wire_dtype": wire_dtype}
        return super().narrowed(given, dtype)


class OfQuantized(OfNormed):
    def __init__(self, given: Given, results: list[Tensor]) -> None:
        raise ValueError(
            "an input requires gradients, but a norm with quantize has none; detach it, or call "
            "under torch.no_grad()"
        )


class Quantizing(Normed):
    """Its results, and its `out`, are y's values, h, and y's scales."""

    suffix, returns = "_quantized", "Tensor[]"
    gradient: ClassVar[type[Any]] = OfQuantized
    quantizes = True

    @classmethod
    def outs(cls, given: Given) -> list[Any]:
        return list(given["out"])

    @classmethod
    def pack(cls, given: Given, results: list[Any]) -> Any:
        return (results[0], results[2]), results[1]
