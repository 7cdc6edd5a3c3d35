"""`all_gather_matmul`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from distmm.comm.group import Group
from distmm.ops import arguments, arrays, dispatch, routing, shapes
from distmm.ops.arguments import traits
from distmm.ops.gather_plan import NAME, Checked, GatherPlan, Options, Weight, select
from distmm.ops.plan import attempt, find, keep
from distmm.registry import REGISTRY

Tensor = torch.Tensor

_LISTS = ("b", "bias", "scale_b", "out")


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
    if not attempt(team, results, fresh, plan.run, (a, scale_a, weights, gathered)):
        return run(group, options, a, b, scale_a, **per_weight)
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
    results = routing.call(NAME, named, given, _LISTS)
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
    arguments.check_group(group)
    split = None if counts is None else shapes.as_counts(counts)
    options = Options(gather_dim, split, bool(return_gathered), alpha, out_dtype)
    given = {"a": a, "b": b, "bias": bias, "out": out, "scale_a": scale_a, "scale_b": scale_b}
    if arrays.plain(*given.values()):
        return run(group, options, **given)
    if routing.wanted(given):
        return by_operator(group.name, options, **given)
    return routing.directly(partial(run, group, options), _LISTS, given)
