"""An all-gather's checked call, and its kernels in their order."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distmm.comm import faults
from distmm.comm.group import Group
from distmm.kernels.call import FP8, AllGatherCall
from distmm.kernels.collective import Collective, after_barrier
from distmm.ops import arguments, dispatch, matmul, shapes
from distmm.ops.arguments import dtype_name
from distmm.ops.gathering import Gatherer
from distmm.ops.plan import Kernel, Plan

Tensor = torch.Tensor

NAME = "all_gather_matmul"


class Options(NamedTuple):
    """A call's arguments other than its arrays and its group, unchecked."""

    gather_dim: Any
    counts: shapes.Shape | None
    return_gathered: bool
    alpha: Any
    out_dtype: Any


class Weight(NamedTuple):
    """One `b` with what belongs to it."""

    b: Tensor
    bias: Tensor | None
    scale_b: Tensor | None
    out: Tensor | None


class Checked:
    """One weight, the widest, shares the gather's launch. The others follow as plain matmuls."""

    def __init__(
        self,
        group: Group,
        options: Options,
        a: Tensor,
        scale_a: Tensor | None,
        weights: Sequence[Weight],
    ) -> None:
        group.check()
        for weight in weights:
            arguments.check_operands(a, weight.b, weight.bias, group.device, "the group")
        own = tuple(a.shape)
        self.dim, counts = shapes.check_gather(
            own, options.gather_dim, options.counts, group.rank, group.size
        )
        self.shape = whole = (*own[: self.dim], sum(counts), *own[self.dim + 1 :])
        self.like = like = a.new_empty(()).expand(whole)
        invariant = group._team.settings.batch_invariant
        self.products = []
        for b, bias, scale_b, _ in weights:
            self.products.append(
                matmul.check(
                    like, b, bias, None, scale_b, options.alpha, options.out_dtype, invariant
                )
            )
        arguments.check_scales(a, weights[0].b, scale_a, None)
        if scale_a is not None and self.dim == len(own) - 1:
            raise ValueError(
                "scale_a can't be gathered along K, where the ranks' shards share their rows; "
                "put a scale that all ranks have into alpha"
            )
        self.lead = max(range(len(weights)), key=lambda i: weights[i].b.shape[-1])
        call, local = self.products[self.lead]
        self.folding = shapes.fold_gathered(local, whole, self.dim)
        by_rows = self.dim < len(own) - 1 and all(
            folding.shared_b or (self.dim == len(own) - 2 and folding.product[:-1] == whole[:-1])
            for _, folding in self.products
        )
        rows = math.prod(own[self.dim + 1 : -1])
        batch, k = math.prod(own[: self.dim]), own[-1] if self.dim < len(own) - 1 else 1
        signature = faults.signature(
            call=NAME,
            gathered=list(whole),
            dtype=dtype_name(a.dtype),
            gather_dim=self.dim,
            # Ranks that differ in their rows and pass no counts differ in `gathered`.
            counts=None if len(set(counts)) == 1 else list(counts),
        )
        self.call = AllGatherCall(
            device=a.device,
            batch=batch,
            m=sum(counts) * rows,
            n=call.n if by_rows else 0,
            k=k,
            dtype=a.dtype,
            out_dtype=call.out_dtype,
            alpha=call.alpha,
            has_bias=call.has_bias and by_rows,
            batch_invariant=invariant,
            group=group,
            counts=tuple(count * rows for count in counts),
            by_rows=by_rows,
            signature=signature,
        )
        shapes.check_limits(batch, self.call.m, k, whole)


def select(call: AllGatherCall) -> dispatch.Explanation:
    return dispatch.choose(NAME, call.group._team.target, call)


class GatherPlan:
    def __init__(self, checked: Checked, keeps_gathered: bool) -> None:
        self._checked = checked
        call, team = checked.call, checked.call.group._team
        chosen = dispatch.permitted(select(call), team.settings.strict)
        call = replace(call, signature=faults.extend(call.signature, kernel=chosen.__qualname__))
        self._kernel: Kernel = after_barrier(call, None)
        self._lead = None
        if call.batch * call.m * call.k:
            kernel: Any = chosen(call)
            self._kernel = kernel if issubclass(chosen, Collective) else after_barrier(call, kernel)
            self._lead = checked.lead if call.by_rows else None
        self.products = [
            Plan(product, checked.folding, 0, self._run_lead)
            if i == self._lead
            else Plan(product, folding, 0, matmul.kernel_for(product, strict=False))
            for i, (product, folding) in enumerate(checked.products)
        ]
        self._order = sorted(range(len(self.products)), key=lambda i: i != self._lead)
        self._keeps_gathered = keeps_gathered or len(self.products) > (self._lead is not None)
        self._scale_gatherer = None
        if call.dtype == FP8 and checked.dim < len(checked.shape) - 1:
            signature = faults.extend(call.signature, step="scales")
            self._scale_gatherer = Gatherer(call.group, signature, call.batch, call.counts, 4)

    def new_gathered(self, a: Tensor) -> Tensor | None:
        return a.new_empty(self._checked.shape) if self._keeps_gathered else None

    def run(
        self, a: Tensor, scale_a: Tensor | None, weights: Sequence[Weight], gathered: Tensor | None
    ) -> None:
        call = self._checked.call
        if self._scale_gatherer is not None:
            own = shapes.expand_scale(scale_a, (*a.shape[:-1], 1), a.device)
            scale_a = own.new_empty(*self._checked.shape[:-1], 1)
            self._scale_gatherer(own, scale_a)
        batch = (call.batch,) if call.batch != 1 else ()
        rows = a.reshape(*batch, call.counts[call.group.rank], call.k)
        folded = None if gathered is None else gathered.view(*batch, call.m, call.k)
        if self._lead is None:
            nothing = a.new_empty(*batch, call.m, 0, dtype=call.out_dtype)
            self._kernel(rows, a.new_empty(call.k, 0), None, nothing, gathered=folded)
        for i in self._order:
            b, bias, scale_b, out = weights[i]
            whole = self._checked.like if i == self._lead else gathered
            named = {"rows": rows, "gathered": folded} if i == self._lead else {}
            assert whole is not None and out is not None
            self.products[i].run(whole, b, bias, out, scale_a, scale_b, **named)

    def _run_lead(
        self, _: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, rows: Tensor, **named: Any
    ) -> None:
        self._kernel(rows, b, bias, out, **named)
