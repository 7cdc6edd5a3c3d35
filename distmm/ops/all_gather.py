"""`all_gather_matmul`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from distmm.comm import faults
from distmm.comm.group import Group, communicator
from distmm.core import arrays, shapes
from distmm.core.arguments import COUNTS, EPILOGUE, FLAG, GROUP, INTEGER, OPERANDS, SCALES, Array
from distmm.core.operation import Given, Launch, Operation, Result, powers_below
from distmm.core.product import Feeder, Product
from distmm.kernels import select
from distmm.kernels.call import FP8, AllGatherCall, MatmulCall, dtype_name
from distmm.kernels.chunks import Transfer
from distmm.kernels.fallback.join import Join
from distmm.kernels.spec import Bound, KernelSpec
from distmm.ops.gradients import OfGather
from distmm.torch_ops.route import defines

Tensor = torch.Tensor


def _each_weight(given: Given) -> list[Given]:
    """The arguments as they would be with each `b` alone."""
    b, several = given["b"], isinstance(given["b"], (list, tuple))
    if several and not b:
        raise ValueError("b is an empty list, but must hold at least one weight")
    listed = [name for name in ("b", "bias", "scale_b", "out") if given[name] is not None]
    for name in listed:
        if isinstance(given[name], (list, tuple)) != several:
            raise TypeError(f"{name} must be a list exactly if b is one")
        if several and len(given[name]) != len(b):
            raise ValueError(f"{name} has {len(given[name])} entries, but b has {len(b)}")
    if not several:
        return [given]
    return [given | {name: given[name][i] for name in listed} for i in range(len(b))]


class AllGather(Operation):
    """One weight, the widest, shares the gather's launch. The others follow as plain matmuls."""

    name = "all_gather_matmul"
    arguments = (
        OPERANDS
        | {"group": GROUP, "gather_dim": INTEGER, "counts": COUNTS, "return_gathered": FLAG}
        | EPILOGUE
        | SCALES
        | {"b": Array(required=True, many=True), "bias": Array(many=True)}
        | {"scale_b": Array(many=True, scale=True)}
    )
    returns = "Tensor[]"
    gradient = OfGather

    def __init__(self, given: Given, rank: int, size: int) -> None:
        own = tuple(given["a"].shape)
        dim, counts = shapes.check_gather(own, given["gather_dim"], given["counts"], rank, size)
        self._dim, self._counts = dim, counts
        self._whole = whole = (*own[:dim], sum(counts), *own[dim + 1 :])
        self._products = [Product(weight, whole) for weight in _each_weight(given)]
        if given["scale_a"] is not None and dim == len(own) - 1:
            raise ValueError(
                "scale_a can't be gathered along K, where the ranks' shards share their rows; "
                "put a scale that all ranks have into alpha"
            )
        self.flops = sum(product.flops for product in self._products)
        self.results = [
            Result(product.shape, product.out_dtype, f"out[{i}]")
            for i, product in enumerate(self._products)
        ] + [Result(whole, given["a"].dtype)] * given["return_gathered"]

    def call(self, group: Group) -> AllGatherCall:
        whole, dim, counts, products = self._whole, self._dim, self._counts, self._products
        self._foldings = foldings = [product.fold() for product in products]
        last = len(whole) - 1
        by_rows = dim < last and all(
            folding.shared_b or (dim == last - 1 and folding.product[:-1] == whole[:-1])
            for folding in foldings
        )
        widest = max(range(len(products)), key=lambda i: products[i].shape[-1])
        rows, batch = math.prod(whole[dim + 1 : -1]), math.prod(whole[:dim])
        fields = products[widest].fields(foldings[widest])
        fields |= {"batch": batch, "m": sum(counts) * rows, "k": whole[-1] if dim < last else 1}
        if not by_rows:
            fields |= {"n": 0, "has_bias": False}
        shapes.check_limits(batch, fields["m"], fields["k"], whole)
        signature = faults.signature(
            call=self.name,
            gathered=list(whole),
            dtype=dtype_name(fields["dtype"]),
            gather_dim=dim,
            # Ranks that differ in their rows and pass no counts differ in `gathered`.
            counts=None if len(set(counts)) == 1 else list(counts),
        )
        call = AllGatherCall(
            **fields,
            batch_invariant=communicator(group).settings.batch_invariant,
            group=group,
            counts=tuple([count * rows for count in counts]),
            by_rows=by_rows,
            signature=signature,
        )
        self._lead = widest if by_rows and not call.empty else None
        self._followers = {
            i: MatmulCall(**product.fields(foldings[i]), batch_invariant=call.batch_invariant)
            for i, product in enumerate(products)
            if i != self._lead
        }
        return call

    def specs(self, call: AllGatherCall, strict: bool) -> list[KernelSpec]:
        """The gather's, then each follower's, then that of the gather of the scales, if any."""
        specs = [select.specify(call, strict), *map(select.specify, self._followers.values())]
        if call.dtype == FP8 and self._dim < len(self._whole) - 1:
            signature = faults.extend(specs[0].call.signature, step="scales")
            sizes = tuple(count * torch.float32.itemsize for count in call.counts)
            specs.append(Join.specify(Transfer(call.comm, signature, sizes, call.batch)))
        return specs

    def bind(self, call: AllGatherCall, *kernels: Bound) -> Launch:
        gather, *others = kernels
        whole, lead, returns_gathered = (
            self._whole,
            self._lead,
            len(self.results) > len(self._products),
        )
        followers = {
            i: Feeder(follower, self._foldings[i], others.pop(0))
            for i, follower in self._followers.items()
        }
        join_scales = others.pop() if others else None
        batch, own_rows = (call.batch,) * (call.batch != 1), call.counts[call.group.rank]
        if lead is not None:
            leader = Feeder(call, shapes.fold_gathered(self._foldings[lead], self._dim), gather)

        def launch(given: Given, results: list[Tensor]) -> None:
            a = given["a"]
            if join_scales is not None:
                own = shapes.expand_scale(given["scale_a"], (*a.shape[:-1], 1), a.device)
                given = given | {"scale_a": own.new_empty(*whole[:-1], 1)}
                join_scales(own, given["scale_a"])
            weights = [given] if isinstance(given["b"], Tensor) else _each_weight(given)
            gathered = (
                results[-1] if returns_gathered else a.new_empty(whole) if followers else None
            )
            folded = None if gathered is None else gathered.view(*batch, call.m, call.k)
            if lead is not None:
                leader.feed(weights[lead], results[lead], gathered=folded)
            else:
                b, out = (
                    a.new_empty(call.k, 0),
                    a.new_empty(*batch, call.m, 0, dtype=call.out_dtype),
                )
                gather(a.reshape(*batch, own_rows, call.k), b, None, out, gathered=folded)
            for i, feeder in followers.items():
                feeder.feed(weights[i] | {"a": gathered}, results[i])

        return launch

    def smaller(self, given: Given) -> Iterator[Given]:
        if given["counts"] is None or self._dim != len(self._whole) - 2:
            yield from super().smaller(given)
            return
        for m in powers_below(max(self._counts)):
            counts = [min(count, m) for count in self._counts]
            yield given | {"a": given["a"][..., :m, :], "scale_a": None, "counts": counts}

    @classmethod
    def outs(cls, given: Given) -> list[Any]:
        return [weight["out"] for weight in _each_weight(given)]

    @classmethod
    def pack(cls, given: Given, results: list[Any]) -> Any:
        b = given["b"]
        products = results[: len(b)] if isinstance(b, (list, tuple)) else results[0]
        return (products, results[-1]) if given["return_gathered"] else products

    @classmethod
    def for_operator(cls, given: Given) -> Given:
        """Autograd doesn't follow a list that may hold None, so a list is whole or left out."""
        weights = _each_weight(given)
        b = [weight["b"] for weight in weights]
        changes: Given = {"b": b}
        for name, value in (("bias", 0), ("scale_b", 1)):
            if present := arrays.leaves(given[name]):
                changes[name] = [
                    present[0].new_full(w["b"].shape[-1:], value) if w[name] is None else w[name]
                    for w in weights
                ]
            else:
                changes[name] = None
        # Without it, the weights' gradients would take a second gather.
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in b):
            changes["return_gathered"] = True
        return given | changes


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
        scale_a: What this rank's shard of an FP8 `a` is multiplied by: one float32, or one for
            each row. It is gathered with the rows.
        scale_b: The same for `b`: one, or one for each column.
    """
