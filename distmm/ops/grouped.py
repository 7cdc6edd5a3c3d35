"""`grouped_matmul`."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from distmm.core import checks, shapes, weights
from distmm.core.arguments import LISTS, OPERANDS
from distmm.core.arrays import map_leaves
from distmm.core.operation import Given, Launch, Result
from distmm.core.product import Feeder, Product
from distmm.core.writer import Writer, narrowed
from distmm.kernels.call import GroupedCall, MatmulCall, dtype_name, made
from distmm.kernels.spec import Bound
from distmm.ops.activation import ACTIVATION, NotKept
from distmm.ops.grouped_gradient import OFFSETS, OfGrouped
from distmm.ops.matmul import Matmul
from distmm.splits import ceil_div
from distmm.torch_ops.route import defines


class Grouped(Matmul):
    name = "grouped_matmul"
    arguments = OPERANDS | OFFSETS | Matmul.arguments
    gradient: ClassVar[type[Any]] = OfGrouped
    keeps = False  # the activation's input, as a second result

    def check_options(self, given: Given) -> None:
        super().check_options(_one_product(given))
        self._types |= {"keeps_input": self.keeps, "accumulate": self.reads_out}
        if (dtype := given["offsets"].dtype) not in (torch.int32, torch.int64):
            raise TypeError(f"offsets has dtype {dtype_name(dtype)}, but must be int32 or int64")

    def check_shapes(self, given: Given) -> None:
        given = _one_product(given)
        for weight in weights.each_weight(given):
            _check_experts(weight, self._types["out_dtype"])
        product = Product(_with_broadcast_scales(given) | {"bias": None}, self._types)
        self._experts, product.shape = product.shape[0], product.shape[1:]
        self.products, dtype = [product], product.out_dtype
        self.results = [Result(narrowed(product.result_shape[1:], self._types["writer"]), dtype)]
        self.results += [Result(product.shape, dtype)] * self.keeps

    def call(self, group: None) -> MatmulCall:
        (product,), experts = self.products, self._experts
        (_, k), (_, n) = product.a, product.shape
        self._folding = shapes.fold_local(product.a, (k, n), product.shape)
        if experts * ceil_div(k, 64) * ceil_div(n, 16) > shapes.LARGEST:
            raise ValueError(
                f"b is too large, at {list(product.b)}: it may have at most {shapes.LARGEST} "
                "blocks of 64 x 16"
            )
        # With no experts there is nothing for a kernel to do.
        fields = product.fields(self._folding)
        return made(GroupedCall, fields, experts=experts, batch=min(experts, 1))

    def bind(self, call: MatmulCall, *kernels: Bound) -> Launch:
        feed = Feeder(call, self._folding, *kernels).feed

        def launch(given: Given, results: list[Tensor]) -> None:
            if not call.empty:
                named = {"offsets": given["offsets"]} | ({"kept": results[1]} if self.keeps else {})
                feed(_with_broadcast_scales(_one_product(given)), results[0], **named)
            elif not call.accumulate:
                for result in results:
                    result.zero_()

        return launch


class Activated(Grouped):
    suffix, returns = "_activated", "Tensor[]"
    arguments = Grouped.arguments | LISTS | ACTIVATION
    gradient: ClassVar[type[Any]] = NotKept

    @classmethod
    def for_operator(cls, given: Given) -> Given:
        return weights.as_lists(given, experts=True)


class Keeping(Activated):
    suffix, gradient, keeps = "_keeping", OfGrouped, True


class Accumulating(Activated):
    suffix, reads_out = "_accumulating", True


Grouped.variants = (Activated, Keeping, Accumulating)


def _one_product(given: Given) -> Given:
    return given if isinstance(given["b"], Tensor) else weights.only_product(given)


def _check_experts(weight: Given, out_dtype: torch.dtype) -> None:
    a, b, offsets, bias, scale = (weight[x] for x in ("a", "b", "offsets", "bias", "scale_b"))
    for name, tensor, ndim, form in (("a", a, 2, "[M, K]"), ("b", b, 3, "[E, K, N]")):
        if tensor.ndim != ndim:
            raise ValueError(f"{name} must be {form}, but has shape {list(tensor.shape)}")
    experts, _, n = b.shape
    if offsets.shape != (experts,):
        raise ValueError(
            f"offsets must have shape [E] = [{experts}], but has {list(offsets.shape)}"
        )
    checks.check_bias(bias, n, out_dtype, experts)
    checks.check_leads_with_experts("scale_b", scale, experts)


def _with_broadcast_scales(given: Given) -> Given:
    if given["scale_b"] is None:
        return given
    return given | {"scale_b": map_leaves(broadcast_scale, given["scale_b"])}


def broadcast_scale(scale: Tensor) -> Tensor:
    """One for each expert, or for each of its columns, gets the dimensions of the weights."""
    while scale.ndim in (1, 2):
        scale = scale[:, None]
    return scale


@defines(Grouped)
def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    alpha: float | complex = 1.0,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    writer: Writer | None = None,
    batch_invariant: bool = False,
    strict: bool = False,
    activation: str | None = None,
    accumulate: bool = False,
) -> Any:
    """Return `matmul` of each expert's rows of `a` with that expert's `b`, as one `[M, N]`.

    The keywords are those of `matmul`. `bias` and `scale_b` lead with E.

    Args:
        a: `[M, K]`, with the first expert's rows first.
        b: `[E, K, N]`. Pass weights stored `[E, N, K]` as `weights.mT`.
        offsets: `[E]`, in int32 or int64, on the device of `a`: where each expert's rows end. Rows
            after the last expert's give zeros.
    """
