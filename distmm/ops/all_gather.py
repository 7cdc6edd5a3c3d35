"""`all_gather_matmul`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distmm.comm import faults, names
from distmm.comm.group import Group, communicator
from distmm.core import arrays, shapes
from distmm.core.arguments import COUNTS, EPILOGUE, FLAG, GROUP, INTEGER, OPERANDS, SCALES, Array
from distmm.core.operation import Given, Launch, Operation, Result, powers_below
from distmm.core.product import Feeder, Product, check_types
from distmm.kernels import select
from distmm.kernels.call import FP8, AllGatherCall, MatmulCall, changed, dtype_name, made
from distmm.kernels.chunks import Transfer
from distmm.kernels.fallback.join import Join
from distmm.kernels.spec import Bound, KernelSpec
from distmm.ops.gradients import of_b, over_rows, transposed
from distmm.splits import ceil_div
from distmm.torch_ops.autograd import Gradient
from distmm.torch_ops.route import defines


def _each_weight(given: Given) -> list[Given]:
    """The arguments as they would be with each `b` alone."""
    b, several = given["b"], isinstance(given["b"], (list, tuple))
    if several and not b:
        raise ValueError("b is an empty list, but must hold at least one weight")
    weights = [given.copy() for _ in b] if several else [given]
    for name in ("b", "bias", "scale_b", "out"):
        if (value := given[name]) is None:
            continue
        if isinstance(value, (list, tuple)) != several:
            raise TypeError(f"{name} must be a list exactly if b is one")
        if several and len(value) != len(b):
            raise ValueError(f"{name} has {len(value)} entries, but b has {len(b)}")
        for i, entry in enumerate(value if several else ()):
            weights[i][name] = entry
    return weights


class OfGather(Gradient):
    """All that reaches the gathered `a` is joined along K, for one reduce-scatter."""

    def __init__(self, given: Given, results: list[Tensor]) -> None:
        super().__init__(given, results)
        self.group_name, self.returns_gathered = given["group"], given["return_gathered"]
        self.split = given["gather_dim"], given["counts"]
        self.bias_dtypes = [bias.dtype for bias in given["bias"] or ()]

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        a = results[-1] if self.returns_gathered else given["a"]
        return [a if any(b.requires_grad for b in given["b"]) else None, *given["b"]]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        (a, *weights), results = saved, arriving
        own = tuple(self.a_shape)
        dim, counts = shapes.check_gather(own, *self.split, *names.place(self.group_name))
        self.among = self.group_name, dim, counts
        *_, k = self.shape = (*own[:dim], sum(counts), *own[dim + 1 :])
        if any(needs["b"]) and not self.returns_gathered:
            _, a = torch.ops.distmm.all_gather_matmul(a, [a.new_empty(k, 0)], *self.among, True)
        found: Given = {"b": [None] * len(weights), "bias": [None] * len(self.bias_dtypes) or None}
        terms = []
        for i, (b, result) in enumerate(zip(weights, results, strict=False)):
            if result is None:
                continue
            terms.append((result.to(self.dtype), b.mH))
            if needs["b"][i]:
                found["b"][i] = of_b(a, terms[-1][0], tuple(b.shape), transposed(b), self.alpha)
            if self.bias_dtypes and needs["bias"][i]:
                found["bias"][i] = over_rows(result, self.bias_dtypes[i])
        if needs["a"]:
            of_gathered = results[-1] if self.returns_gathered else None
            found["a"] = self._of_a(terms, of_gathered, weights[0])
        return found

    def _of_a(self, terms: list[tuple[Tensor, Tensor]], of_gathered: Any, like: Tensor) -> Any:
        alpha, k = self.alpha, self.shape[-1]
        if of_gathered is not None:
            terms = [(g, b * alpha if alpha != 1 else b) for g, b in terms]
            terms.append((of_gathered, torch.eye(k, dtype=like.dtype, device=like.device)))
            alpha = 1.0
        if not terms:  # the other ranks may have some
            terms = [(like.new_empty(*self.shape[:-1], 0), like.new_empty(0, k))]
        gs, bs = zip(*(self._unbroadcast(*term) for term in terms), strict=True)
        g, b = gs[0], bs[0]
        if len(terms) > 1:
            batch = torch.broadcast_shapes(*(b.shape[:-2] for b in bs))
            g, b = torch.cat(gs, -1), torch.cat([b.expand(*batch, -1, -1) for b in bs], -2)
        return torch.ops.distmm.matmul_reduce_scatter(g, b, *self.among, "sum", alpha)

    def _unbroadcast(self, g: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Moves the dimensions along which `a` was broadcast into K, so `g @ b` sums over them."""
        if g.shape[:-1] == self.shape[:-1]:
            return g, b
        *batch, m, n = g.shape
        padded = (1,) * (g.ndim - len(self.shape)) + self.shape
        summed = [i for i, size in enumerate(batch) if padded[i] != size]
        kept = [i for i in range(len(batch)) if i not in summed]
        depth = math.prod([batch[i] for i in summed]) * n
        g = g.permute(*kept, -2, *summed, -1).reshape(*self.shape[:-2], m, depth)
        b = b.expand(*batch, -1, -1).permute(*kept, *summed, -2, -1)
        return g, b.reshape(*self.shape[:-2], depth, self.shape[-1])


class AllGather(Operation):
    """The widest weight leads: it is the call's own `b`.

    The others join it in the gather's launch if the kernel class takes lists, and else follow as
    plain matmuls.
    """

    name = "all_gather_matmul"
    arguments = OPERANDS | {"group": GROUP, "gather_dim": INTEGER, "counts": COUNTS}
    arguments |= {"return_gathered": FLAG} | EPILOGUE | SCALES
    arguments |= {"b": Array(required=True, many=True), "bias": Array(many=True)}
    arguments |= {"scale_b": Array(many=True, scale=True)}
    returns = "Tensor[]"
    gradient = OfGather

    def check_options(self, given: Given) -> None:
        self._types = [check_types(weight) for weight in _each_weight(given)]
        dtype = dtype_name(given["a"].dtype)
        self._agreed = faults.signature(call=self.name, gathered="{}", dtype=dtype, gather_dim="{}")

    def check_shapes(self, given: Given) -> None:
        own, split = tuple(given["a"].shape), (given["gather_dim"], given["counts"])
        dim, counts = shapes.check_gather(own, *split, self.rank, self.size)
        self._dim, self._counts = dim, counts
        self._whole = whole = (*own[:dim], sum(counts), *own[dim + 1 :])
        self.products, self.results = [], []
        weights = [given] if isinstance(given["b"], Tensor) else _each_weight(given)
        for i, weight in enumerate(weights):
            self.products.append(product := Product(weight, self._types[i], whole))
            self.results.append(Result(product.shape, product.out_dtype, f"out[{i}]"))
        if given["return_gathered"]:
            self.results.append(Result(whole, given["a"].dtype))
        if given["scale_a"] is not None and dim == len(own) - 1:
            raise ValueError(
                "scale_a can't be gathered along K, where the ranks' shards share their rows; "
                "put a scale that all ranks have into alpha"
            )

    def call(self, group: Group) -> AllGatherCall:
        whole, dim, counts, products = self._whole, self._dim, self._counts, self.products
        self._foldings = foldings = [*map(Product.fold, products)]
        last, widest = len(whole) - 1, 0
        by_rows = dim < last
        for i, own in enumerate(foldings):
            by_rows &= own.shared_b or (dim == last - 1 and own.product[:-1] == whole[:-1])
            widest = i if own.product[-1] > foldings[widest].product[-1] else widest
        rows, batch = math.prod(whole[dim + 1 : -1]), math.prod(whole[:dim])
        m, k = whole[dim] * rows, whole[-1] if dim < last else 1
        shapes.check_limits(batch, m, k, whole)
        signature = self._agreed.format(list(whole), dim)
        if len(set(counts)) > 1:  # ranks that differ in their rows and pass none differ in `whole`
            signature = faults.extend(signature, counts=list(counts))
        invariant = communicator(group).settings.batch_invariant
        fields = products[widest].fields(foldings[widest])
        fields |= {"batch": batch, "m": m, "k": k, "batch_invariant": invariant, "group": group}
        if not by_rows:
            fields |= {"n": 0, "has_bias": False}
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
        if others and self._lead is not None and spec.build is not None:
            # Side by side, the weights must keep within the limits of one.
            cols = call.n + sum([other.n for other in others.values()])
            if call.batch * ceil_div(call.m, 64) * cols <= shapes.LARGEST // 2:
                room = getattr(spec.kernel, "_most_weights", 1) - 1
                self._joiners = [i for i, other in others.items() if other.n][:room]
        if self._joiners:
            widths = tuple([others[i].n for i in self._joiners])
            spec = spec.kernel.specify(changed(spec.call, _other_widths=widths))
        specs = [spec, *(select.specify(x) for i, x in others.items() if i not in self._joiners)]
        if call.dtype == FP8 and self._dim < len(self._whole) - 1:
            signature = faults.extend(specs[0].call.signature, step="scales")
            sizes = tuple(count * torch.float32.itemsize for count in call.counts)
            specs.append(Join.specify(Transfer(call.comm, signature, sizes, call.batch)))
        return specs

    def bind(self, call: AllGatherCall, *kernels: Bound) -> Launch:
        gather, *others = kernels
        whole, lead = self._whole, self._lead
        returns_gathered, flat = len(self.results) > len(self.products), whole == (call.m, call.k)
        joiners: dict[int, Feeder] = {}
        followers: dict[int, Feeder] = {}
        for i, other in self._others.items():
            if i in self._joiners:
                joiners[i] = Feeder(
                    other, shapes.fold_gathered(self._foldings[i], self._dim), gather
                )
            else:
                follower = Feeder(other, self._foldings[i], others.pop(0))
                followers |= {} if other.empty else {i: follower}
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
            gathered = a.new_empty(whole) if followers and not returns_gathered else None
            gathered = results[-1] if returns_gathered else gathered
            folded = gathered if gathered is None or flat else gathered.view(*batch, call.m, call.k)
            if lead is not None and joiners:
                joined = [feeder.weight(weights[i], results[i]) for i, feeder in joiners.items()]
                leader.feed(weights[lead], results[lead], gathered=folded, others=joined)
                for (i, feeder), weight in zip(joiners.items(), joined, strict=True):
                    feeder.write_back(results[i], weight.out)
            elif lead is not None:
                leader.feed(weights[lead], results[lead], gathered=folded)
            else:
                b = a.new_empty(call.k, 0)
                out = a.new_empty(*batch, call.m, 0, dtype=call.out_dtype)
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
        changes: Given = {"b": b, "bias": None, "scale_b": None}
        for name, value in (("bias", 0), ("scale_b", 1)):
            if given[name] is not None and (present := arrays.leaves(given[name])):
                changes[name] = [
                    present[0].new_full(w["b"].shape[-1:], value) if w[name] is None else w[name]
                    for w in weights
                ]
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
