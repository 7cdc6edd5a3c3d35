"""`all_gather_matmul`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from distmm.group import faults
from distmm.group.group import Group
from distmm.group.memory import SharingError
from distmm.kernels.call import FP8, AllGatherCall
from distmm.kernels.collective import Collective, after_meeting
from distmm.ops import arguments, arrays, dispatch, matmul, routing, shapes
from distmm.ops.arguments import dtype_name, traits
from distmm.ops.gathering import Gatherer
from distmm.ops.plan import Kernel, Plan, find, keep, spoil
from distmm.registry import REGISTRY

Tensor = torch.Tensor

_NAME = "all_gather_matmul"
_LISTS = ("b", "bias", "scale_b", "out")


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


def _weights(b: Any, **others: Any) -> list[Weight]:
    several = isinstance(b, list)
    if several and not b:
        raise ValueError("b is an empty list, but must hold at least one weight")
    for name, given in others.items():
        if given is not None and isinstance(given, list) != several:
            raise TypeError(f"{name} must be a list exactly if b is one")
        if given is not None and several and len(given) != len(b):
            raise ValueError(f"{name} has {len(given)} entries, but b has {len(b)}")
    if not several:
        return [Weight(b, **others)]
    columns = (others[name] or [None] * len(b) for name in Weight._fields[1:])
    return [Weight(*row) for row in zip(b, *columns, strict=True)]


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
                "scale_a can't be gathered along K, where the ranks' pieces share their rows; "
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
            call=_NAME,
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
    return dispatch.choose(_NAME, call.group._team.target, call)


class GatherPlan:
    def __init__(self, checked: Checked, keeps_gathered: bool) -> None:
        self._checked = checked
        call, team = checked.call, checked.call.group._team
        chosen = dispatch.permitted(select(call), team.settings.strict)
        call = replace(call, signature=faults.extend(call.signature, kernel=chosen.__qualname__))
        self._kernel: Kernel = after_meeting(call, None)
        self._lead = None
        if call.batch * call.m * call.k:
            kernel: Any = chosen(call)
            self._kernel = kernel if issubclass(chosen, Collective) else after_meeting(call, kernel)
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


def check(
    a: Tensor, b: Any, group: Group, bias: Any, scale_a: Any, scale_b: Any, counts: Any, **rest: Any
) -> Checked:
    arguments.check_group(group)
    options = Options(counts=None if counts is None else shapes.as_counts(counts), **rest)
    weights = _weights(b, bias=bias, scale_b=scale_b, out=None)
    return Checked(group, options, a, scale_a, weights)


def _explain(**given: Any) -> dispatch.Explanation:
    return select(check(**given).call)


def run(
    group: Group, options: Options, a: Tensor, b: Any, scale_a: Tensor | None, **per_weight: Any
) -> Any:
    team, weights = group._team, _weights(b, **per_weight)
    others = tuple(traits(x) for weight in weights for x in weight[:3])
    key = (traits(a), traits(scale_a), others, options, REGISTRY.version)
    plan = find(team.plans, key)
    fresh = plan is None
    if plan is None:
        checked = Checked(group, options, a, scale_a, weights)
        plan = keep(team.plans, key, GatherPlan(checked, options.return_gathered))
    inputs: dict[str, Tensor | None] = {"a": a, "scale_a": scale_a}
    if per_weight["out"] is not None:
        for i, weight in enumerate(weights):
            suffix = f"[{i}]" if len(weights) > 1 else ""
            inputs.update(
                (name + suffix, x) for name, x in zip(Weight._fields[:3], weight, strict=False)
            )
    results: list[Tensor] = []
    for i, (product, weight) in enumerate(zip(plan.products, weights, strict=True)):
        results.append(product.result(weight.out, **inputs))
        inputs[f"out[{i}]"] = weight.out
    weights = [Weight(*weight[:3], result) for weight, result in zip(weights, results, strict=True)]
    gathered = plan.new_gathered(a)
    try:
        if fresh:
            team.rehearse(plan.run, a, scale_a, weights, gathered)
        team.run(plan.run, a, scale_a, weights, gathered)
    except SharingError as error:
        team.fall_back(str(error), warn=True)
        return run(group, options, a, b, scale_a, **per_weight)
    except faults.FAULTS:
        spoil(*results)
        raise
    result = results if isinstance(b, list) else results[0]
    return (result, gathered) if options.return_gathered else result


def by_operator(group_name: str, options: Options, **given: Any) -> Any:
    """As `run`, for torch to see. Arrays other than `a` and `b` may be left out."""
    given = arrays.as_tensors(given, _LISTS, for_operator=True)
    weights = _weights(given["b"], **{name: given.get(name) for name in Weight._fields[1:]})
    several = isinstance(given["b"], list)
    b, bias, scale_b, out = (list(column) for column in zip(*weights, strict=True))
    given |= {
        "b": b,
        "bias": _filled(bias, 0, [weight.shape[-1:] for weight in b]),
        "scale_b": _filled(scale_b, 1, [()] * len(b)),
        "out": None if given.get("out") is None else out,
    }
    # Without it, the weights' gradients would take a second gather.
    keeps_gathered = options.return_gathered or routing.tracked({"b": b})
    named = dict(zip(Options._fields, options, strict=True))
    named |= {"group_name": group_name, "return_gathered": keeps_gathered}
    results = routing.call(_NAME, named, given, _LISTS)
    result = results[: len(b)] if several else results[0]
    return (result, results[-1]) if options.return_gathered else result


def _filled(tensors: list[Any], value: int, sizes: Sequence[shapes.Shape]) -> list[Tensor] | None:
    """With `value` in place of each None, unless all are."""
    present = arrays.leaves(tensors)
    if not present:
        return None
    return [
        present[0].new_full(size, value) if tensor is None else tensor
        for tensor, size in zip(tensors, sizes, strict=True)
    ]


@dispatch.explained_by(_explain, _LISTS)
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
        a: This rank's piece of `[..., M, K]`, with any strides.
        b: `[K, N]` or `[..., K, N]`. A list gives a list of results from one gather; `bias`,
            `scale_b` and `out` are then lists too.
        gather_dim: The dimension of `a` along which the pieces are joined.
        counts: Each rank's size in that dimension, if they differ.
        return_gathered: Return `(result, concat_over_ranks(a))`.
        bias: `[N]`.
        out: Where to put the result. It must not overlap an input.
        out_dtype: The result's dtype; by default the operands', or bfloat16 for FP8.
        scale_a: What this rank's piece of an FP8 `a` is multiplied by: one float32, or one for
            each row. It is gathered with the rows.
        scale_b: The same for `b`: one, or one for each column.
    """
    arguments.check_group(group)
    split = None if counts is None else shapes.as_counts(counts)
    options = Options(gather_dim, split, bool(return_gathered), alpha, out_dtype)
    given = {"a": a, "b": b, "bias": bias, "out": out, "scale_a": scale_a, "scale_b": scale_b}
    if arrays.plain(*given.values()):
        return run(group, options, **given)
    if routing.wanted(given):
        return by_operator(group.name, options, **given)
    return routing.directly(partial(run, group, options), _LISTS, given)
