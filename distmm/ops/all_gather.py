"""`all_gather_matmul`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.comm.group import Group, communicator
from distmm.core import scales, shapes
from distmm.core.arguments import (
    CHOICE,
    COUNTS,
    EPILOGUE,
    FLAG,
    GROUP,
    INTEGER,
    LISTS,
    OPERANDS,
    SCALES,
    WRITER,
)
from distmm.core.operation import Given, Launch, Operation, Result, first_rows, powers_below
from distmm.core.product import Product, check_types
from distmm.core.weights import OF_A_WEIGHT, as_lists, each_product, each_weight, is_gated
from distmm.core.writer import Writer, code_of, narrowed
from distmm.kernels import select
from distmm.kernels.call import FP8, AllGatherCall, MatmulCall, changed, dtype_name, made
from distmm.kernels.chunks import Transfer
from distmm.kernels.fallback.join import Join
from distmm.kernels.spec import Bound, KernelSpec
from distmm.ops.activation import ACTIVATION, NotKept, check_call, needs_gradients
from distmm.ops.gather_gradient import OfActivatedGather, OfGather
from distmm.ops.gather_launch import GatherLaunch, Roles
from distmm.splits import ceil_div
from distmm.torch_ops.route import defines

# The fields of a gather that multiplies nothing.
_NO_PRODUCT = dict.fromkeys(("block_scales", "activation", "writer"))
_NO_PRODUCT |= {"n": 0, "has_bias": False, "keeps_input": False}


class AllGather(Operation):
    """The widest weight leads: it is the call's own `b`.

    The others join it in the gather's launch if the kernel class takes lists, and else follow as
    plain matmuls.
    """

    name = "all_gather_matmul"
    arguments = OPERANDS | {"group": GROUP, "gather_dim": INTEGER, "counts": COUNTS}
    arguments |= {"return_gathered": FLAG} | EPILOGUE | SCALES | LISTS
    arguments |= {"writer": WRITER, "activation": CHOICE}
    returns = "Tensor[]"
    gradient: ClassVar[type[Any]] = OfGather
    keeps = False  # each activation's input, as further results

    def check_options(self, given: Given) -> None:
        own: Given = {"writer": code_of(given["writer"]), "keeps_input": self.keeps}
        self._types = [check_types(product) | own for product in each_product(given)]
        if own["writer"] and len(self._types) > 1:
            raise ValueError(f"b has {len(self._types)} entries, but a writer takes one weight")
        self._agreed = faults.signature(
            call=self.name,
            gathered="{}",
            dtype="{}",
            gather_dim="{}",
            writer=own["writer"] and "given",
        )

    def check_shapes(self, given: Given) -> None:
        a, split = given["a"], (given["gather_dim"], given["counts"])
        own = tuple(a.shape)
        dim, counts = shapes.check_gather(own, *split, self.rank, self.size)
        self._dim, self._counts = dim, counts
        self._whole = whole = (*own[:dim], sum(counts), *own[dim + 1 :])
        self.products, self.results = [], []
        weights = [given] if isinstance(given["b"], Tensor) else each_product(given)
        for i, (weight, types) in enumerate(zip(weights, self._types, strict=True)):
            self.products.append(product := Product(weight, types, whole))
            shape = narrowed(product.result_shape, types["writer"])
            self.results.append(Result(shape, product.out_dtype, f"out[{i}]"))
        if self.keeps:
            self.results += [Result(x.shape, x.out_dtype) for x in self.products]
        self._returns_gathered, along_k = given["return_gathered"], dim == len(own) - 1
        if self._returns_gathered:
            self.results.append(Result(whole, a.dtype))
        if given["scale_a"] is not None and along_k:
            raise ValueError(
                "scale_a can't be gathered along K, where the ranks' shards share their rows; "
                "put a scale that all ranks have into alpha"
            )
        # A 16-bit `a` is quantised before it is sent, unless anything needs its own values.
        wanted = {types["dtype"] for types in self._types}
        self._sent = FP8 if wanted == {FP8} and not (self._returns_gathered or along_k) else a.dtype
        self._scales_each = 0  # that are sent for a row
        if self._sent == FP8 and not along_k:
            blocked = scales.check_scale_a(a, each_weight(weights[0])[0]["b"], given["scale_a"])
            self._scales_each = scales.blocks_in(own[-1]) if blocked else 1

    def call(self, group: Group) -> AllGatherCall:
        whole, dim, counts, products = self._whole, self._dim, self._counts, self.products
        self._foldings = foldings = [*map(Product.fold, products)]
        last, widest = len(whole) - 1, 0
        by_rows = dim < last and all(types["dtype"] == self._sent for types in self._types)
        for i, own in enumerate(foldings):
            by_rows &= own.shared_b or (dim == last - 1 and own.product[:-1] == whole[:-1])
            widest = i if own.product[-1] > foldings[widest].product[-1] else widest
        rows, batch = math.prod(whole[dim + 1 : -1]), math.prod(whole[:dim])
        m, k = whole[dim] * rows, whole[-1] if dim < last else 1
        shapes.check_limits(batch, m, k, whole)
        signature = self._agreed.format(list(whole), dtype_name(self._sent), dim)
        if self._scales_each > 1:
            signature = faults.extend(signature, scale_a="blocks")
        if len(set(counts)) > 1:  # ranks that differ in their rows and pass none differ in `whole`
            signature = faults.extend(signature, counts=list(counts))
        invariant = communicator(group).settings.batch_invariant
        fields = products[widest].fields(foldings[widest])
        fields |= {"batch": batch, "m": m, "k": k, "batch_invariant": invariant, "group": group}
        if not by_rows:
            fields |= _NO_PRODUCT | {"dtype": self._sent}
        elif self._scales_each > 1:
            fields["_scales_travel"] = True
        counts = counts if rows == 1 else tuple([count * rows for count in counts])
        self._lead = widest if by_rows and batch * m * k else None
        self._others = {
            i: made(MatmulCall, product.fields(foldings[i]), batch_invariant=invariant)
            for i, product in enumerate(products)
            if i != self._lead
        }
        return made(AllGatherCall, fields, counts=counts, by_rows=by_rows, signature=signature)

    def specs(self, call: AllGatherCall, strict: bool) -> list[KernelSpec]:
        """The gather's, then each follower's, then that of the gather of the scales, if any."""
        spec, others = select.specify(call, strict), self._others
        self._joiners: list[int] = []
        if others and self._lead is not None and spec.build is not None and not call.activation:
            # Side by side, the weights must keep within the limits of one.
            cols = call.n + sum([other.n for other in others.values()])
            if call.batch * ceil_div(call.m, 64) * cols <= shapes.LARGEST // 2:
                room = getattr(spec.kernel, "_most_weights", 1) - 1
                alike = [
                    i for i, x in others.items() if x.n and x.block_scales == call.block_scales
                ]
                self._joiners = alike[:room]
        if self._joiners:
            widths = tuple([others[i].n for i in self._joiners])
            spec = spec.kernel.specify(changed(spec.call, _other_widths=widths))
        specs = [spec, *(select.specify(x) for i, x in others.items() if i not in self._joiners)]
        self._travel = call._scales_travel and getattr(spec.kernel, "_sends_scales", False)
        if self._scales_each and not self._travel:
            signature = faults.extend(specs[0].call.signature, step="scales")
            sizes = tuple(
                count * self._scales_each * torch.float32.itemsize for count in call.counts
            )
            specs.append(Join.specify(Transfer(call.comm, signature, sizes, call.batch)))
        return specs

    def bind(self, call: AllGatherCall, *kernels: Bound) -> Launch:
        roles = Roles(self._lead, self._joiners, self._others, self._foldings)
        call = call if self._travel == call._scales_travel else changed(call, _scales_travel=False)
        gathered = self._whole, self._dim, self._returns_gathered, self._scales_each
        return GatherLaunch(call, roles, *gathered, kernels).launch

    def smaller(self, given: Given) -> Iterator[Given]:
        if given["counts"] is None or self._dim != len(self._whole) - 2:
            yield from super().smaller(given)
            return
        for m in powers_below(max(self._counts)):
            counts = [min(count, m) for count in self._counts]
            yield first_rows(given, m) | {"counts": counts}

    @classmethod
    def resolve(cls, given: Given) -> type[Operation]:
        if given["activation"] is None:
            return cls
        check_call(given)
        return Keeping if needs_gradients(given) else Activated

    @classmethod
    def outs(cls, given: Given) -> list[Any]:
        if is_gated(given):
            return [given["out"]]
        return [weight["out"] for weight in each_weight(given, (*OF_A_WEIGHT, "out"))]

    @classmethod
    def pack(cls, given: Given, results: list[Any]) -> Any:
        b = given["b"]
        several = isinstance(b, (list, tuple)) and not is_gated(given)
        products = results[: len(b)] if several else results[0]
        return (products, results[-1]) if given["return_gathered"] else products

    @classmethod
    def for_operator(cls, given: Given) -> Given:
        listed = as_lists(given)
        # Without it, the weights' gradients would take a second gather.
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in listed["b"]):
            listed["return_gathered"] = True
        return listed


class Activated(AllGather):
    suffix = "_activated"
    gradient: ClassVar[type[Any]] = NotKept
    arguments = AllGather.arguments | ACTIVATION


class Keeping(Activated):
    suffix, gradient, keeps = "_keeping", OfActivatedGather, True


AllGather.variants = (Activated, Keeping)


@defines(AllGather)
def all_gather_matmul(
    a: Any,
    b: Any,
    group: Group,
    *,
    gather_dim: int = -2,
    counts: Sequence[int] | None = None,
    return_gathered: bool = False,
    alpha: float | complex = 1.0,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    activation: str | None = None,
    writer: Writer | None = None,
) -> Any:
    """Return `alpha * concat_over_ranks(a) @ b + bias`. `b`, N and `bias` are this rank's own.

    Args:
        a: This rank's shard of `[..., M, K]`, with any strides.
        b: `[K, N]` or `[..., K, N]`. A list gives a list of results from one gather; `bias`,
            `scale_b` and `out` are then lists too.
        gather_dim: The dimension of `a` along which the shards are joined.
        counts: Each rank's size in that dimension, if they differ.
        return_gathered: Return `(result, concat_over_ranks(a))`.
        bias: `[N]`.
        out: Where to put the result. It must not overlap an input.
        out_dtype: The result's dtype; by default the operands', or bfloat16 for FP8.
        scale_a: As for `matmul`, but of this rank's shard. It is gathered with the rows.
        scale_b: As for `matmul`.
        activation: As for `matmul`. A gated one makes one result of the list `[gate, up]`.
        writer: Takes the finished tiles in place of the built-in store.
    """
