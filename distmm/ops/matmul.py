"""`matmul`."""

from typing import Any

from distmm.core.arguments import EPILOGUE, FLAG, OPERANDS, SCALES, WRITER
from distmm.core.operation import Given, Launch, Operation, Result
from distmm.core.product import Feeder, Product, check_types
from distmm.core.writer import Writer, code_of, narrowed
from distmm.kernels.call import MatmulCall, made
from distmm.kernels.spec import Bound
from distmm.ops.gradients import OfProduct
from distmm.torch_ops.route import defines


class Matmul(Operation):
    name = "matmul"
    arguments = OPERANDS | EPILOGUE | SCALES
    arguments |= {"batch_invariant": FLAG, "strict": FLAG, "writer": WRITER}
    gradient = OfProduct

    def check_options(self, given: Given) -> None:
        own = {"batch_invariant": given["batch_invariant"], "writer": code_of(given["writer"])}
        self._types, self.strict = check_types(given) | own, given["strict"]

    def check_shapes(self, given: Given) -> None:
        self.products = [product := Product(given, self._types)]
        self.results = [Result(narrowed(product.shape, self._types["writer"]), product.out_dtype)]

    def call(self, group: None) -> MatmulCall:
        self._folding = self.products[0].fold()
        return made(MatmulCall, self.products[0].fields(self._folding))

    def bind(self, call: MatmulCall, *kernels: Bound) -> Launch:
        return Feeder(call, self._folding, *kernels).launch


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
) -> Any:
    """Return `alpha * a @ b + bias`, on one device.

    Args:
        a: `[..., M, K]`, with any strides.
        b: `[K, N]` or `[..., K, N]`. Pass a weight stored `[N, K]` as `weight.T`.
        bias: `[N]`.
        out: Where to put the result. It must not overlap an input.
        out_dtype: The result's dtype; by default the operands', or bfloat16 for FP8.
        scale_a: What an FP8 `a` is multiplied by: one float32, or one for each row.
        scale_b: The same for `b`: one, or one for each column.
        writer: Takes the finished tiles in place of the built-in store.
        batch_invariant: Make a row's bits independent of M.
        strict: Raise `FallbackError` where the call would not take distmm's own GPU kernel.
    """
