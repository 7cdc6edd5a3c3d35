"""`matmul`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmm.core import checks, weights
from distmm.core.arguments import CHOICE, EPILOGUE, FLAG, LISTS, OPERANDS, SCALES, SWITCH, WRITER
from distmm.core.operation import Given, Launch, Operation, Result
from distmm.core.product import Feeder, Product, check_types
from distmm.core.writer import Writer, code_of, narrowed
from distmm.kernels.call import MatmulCall, made
from distmm.kernels.fallback.activations import of_inputs
from distmm.kernels.spec import Bound
from distmm.ops.activation import ACTIVATION, NotKept, check_call, needs_gradients
from distmm.ops.gradients import OfList, OfProduct
from distmm.torch_ops.route import defines


class OfActivated(OfList):
    def __init__(self, given: Given, results: list[Tensor]) -> None:
        super().__init__(given, results)
        self._name, self._invariant = given["activation"], given["batch_invariant"]

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        a = given["a"] if any(b.requires_grad for b in given["b"]) else None
        return [a, results[1], *given["b"]]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        (a, kept, *each), (of_result, of_kept) = saved, arriving
        parts = of_inputs(self._name, kept, of_result, of_kept, len(each))
        found = self.of_weights(needs, a, each, parts)
        if needs["a"] and parts[0] is not None:
            whole, b = (torch.cat(x, -1) if len(x) > 1 else x[0] for x in (parts, each))
            found["a"] = torch.ops.distmm.matmul(
                whole.to(self.dtype), b.mH, self.alpha, batch_invariant=self._invariant
            ).sum_to_size(self.a_shape)
        return found


class Matmul(Operation):
    name = "matmul"
    arguments = OPERANDS | EPILOGUE | SCALES
    arguments |= {"batch_invariant": FLAG, "strict": FLAG, "writer": WRITER}
    arguments |= {"activation": CHOICE, "accumulate": SWITCH}
    gradient = OfProduct

    def check_options(self, given: Given) -> None:
        own = {"batch_invariant": given["batch_invariant"], "writer": code_of(given["writer"])}
        self._types, self.strict = check_types(given) | own, given["strict"]

    def check_shapes(self, given: Given) -> None:
        self.products = [product := Product(given, self._types)]
        shape = narrowed(product.result_shape, self._types["writer"])
        self.results = [Result(shape, product.out_dtype)]

    def call(self, group: None) -> MatmulCall:
        self._folding = self.products[0].fold()
        return made(MatmulCall, self.products[0].fields(self._folding))

    def bind(self, call: MatmulCall, *kernels: Bound) -> Launch:
        return Feeder(call, self._folding, *kernels).launch

    @classmethod
    def resolve(cls, given: Given) -> type[Operation]:
        if given["activation"] is None and not given["accumulate"]:
            return cls
        check_call(given)
        if isinstance(given["b"], (list, tuple)) and not weights.is_gated(given):
            raise TypeError("b may be a list only with a gated activation")
        activated, keeping, accumulating = cls.variants
        if not given["accumulate"]:
            return keeping if needs_gradients(given) else activated
        if given["out"] is None:
            raise ValueError("accumulate needs an out to add the result to")
        if given["out_dtype"] is None:
            given["out_dtype"] = dtype = getattr(given["out"], "dtype", None)
            if isinstance(dtype, torch.dtype) and isinstance(given["a"], Tensor):
                checks.check_accumulator(dtype, given["a"], given["b"])
        return accumulating


class Activated(Matmul):
    suffix, returns = "_activated", "Tensor[]"
    arguments = Matmul.arguments | LISTS | ACTIVATION
    gradient: ClassVar[type[Any]] = NotKept
    keeps = False

    def check_options(self, given: Given) -> None:
        super().check_options(weights.only_product(given))
        self._types |= {"keeps_input": self.keeps, "accumulate": self.reads_out}

    def check_shapes(self, given: Given) -> None:
        super().check_shapes(weights.only_product(given))
        self.results += [Result(x.shape, x.out_dtype) for x in self.products if self.keeps]

    def bind(self, call: MatmulCall, *kernels: Bound) -> Launch:
        feed = Feeder(call, self._folding, *kernels).feed

        def launch(given: Given, results: list[Tensor]) -> None:
            one = given if isinstance(given["b"], Tensor) else weights.only_product(given)
            feed(one, results[0], **({"kept": results[1]} if self.keeps else {}))

        return launch

    @classmethod
    def for_operator(cls, given: Given) -> Given:
        return weights.as_lists(given)


class Keeping(Activated):
    """Its second result is the activation's input."""

    suffix, gradient, keeps = "_keeping", OfActivated, True


class Accumulating(Activated):
    suffix, reads_out = "_accumulating", True


Matmul.variants = (Activated, Keeping, Accumulating)


@defines(Matmul)
def matmul(
    a: Any,
    b: Any,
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
    """Return `activation(alpha * a @ b + bias)`, on one device.

    Args:
        a: `[..., M, K]`, with any strides.
        b: `[K, N]` or `[..., K, N]`. Pass a weight stored `[N, K]` as `weight.T`.
        bias: `[N]`.
        out: Where to put the result. It must not overlap an input.
        out_dtype: The result's dtype; by default the operands', or bfloat16 for FP8.
        scale_a: What an FP8 `a` is multiplied by: one scale, one for each row, or one for each
            128 of each row. A 16-bit `a` with an FP8 `b` is quantised, and takes none.
        scale_b: The same for `b` and its columns, or one scale for each block of 128 x 128.
        writer: Takes the finished tiles in place of the built-in store.
        batch_invariant: Make a row's bits independent of M.
        strict: Raise `FallbackError` where the call would not take distmm's own GPU kernel.
        activation: "relu", "gelu", "gelu_tanh" or "silu". Or "swiglu", "geglu" or "geglu_tanh",
            which multiply the second half of the columns by the activation of the first. `b`,
            `bias` and `scale_b` may then each be a list `[gate, up]`.
        accumulate: Add the result to `out`, whose dtype it then has.
    """
