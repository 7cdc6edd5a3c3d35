"""`matmul_reduce_scatter`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from distmm.group import faults
from distmm.group.group import Group
from distmm.group.memory import SharingError
from distmm.kernels.arithmetic import accumulator
from distmm.kernels.call import ReduceScatterCall
from distmm.kernels.collective import Collective, LinkKernel
from distmm.kernels.network import NetworkReduceScatter
from distmm.kernels.windows import in_windows
from distmm.ops import arguments, arrays, dispatch, shapes
from distmm.ops.across_nodes import AcrossNodes
from distmm.ops.arguments import dtype_name, traits
from distmm.ops.plan import Kernel, Plan, find, keep
from distmm.registry import REGISTRY
from distmm.splits import chunk_counts

Tensor = torch.Tensor

_NAME = "matmul_reduce_scatter"


def _check_group(group: Any) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"group must be what distmm.init returns, not {type(group).__name__}")


def _check(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    group: Group,
    scatter_dim: Any,
    counts: shapes.Shape | None,
    op: Any,
    alpha: Any,
    wire_dtype: Any,
    out_dtype: Any,
) -> tuple[ReduceScatterCall, shapes.Folding]:
    group.check()
    arguments.check_operands(a, b, bias, group.device, "the group")
    product = shapes.product_shape(tuple(a.shape), tuple(b.shape))
    dim, counts = shapes.check_split(product, scatter_dim, counts, group.size)
    folding = shapes.fold_scattered(tuple(a.shape), tuple(b.shape), dim, counts, group.rank)
    if not isinstance(op, str) or op not in ("sum", "avg"):
        raise ValueError(f'op must be "sum" or "avg", not {op!r}')
    alpha = arguments.check_alpha(alpha, a.dtype)
    out_dtype = arguments.check_dtype("out_dtype", out_dtype, a.dtype, a.dtype)
    wire_is_named = wire_dtype is not None
    wire_dtype = arguments.check_dtype("wire_dtype", wire_dtype, a.dtype, out_dtype)
    network_dtype = wire_dtype if wire_is_named else accumulator(a.dtype)
    arguments.check_bias(bias, folding.n, out_dtype)
    signature = faults.signature(
        call=_NAME,
        shape=list(product),
        dtype=dtype_name(a.dtype),
        scatter_dim=dim,
        op=op,
        alpha=None if alpha == 1 else alpha,
        bias=None if bias is None else "given",
        out_dtype=None if out_dtype == a.dtype else dtype_name(out_dtype),
        wire_dtype=None if wire_dtype == out_dtype else dtype_name(wire_dtype),
        between_nodes=dtype_name(network_dtype) if group._team.node_by_node else None,
        b=None if folding.shared_b else "batched",
        counts=None if counts == chunk_counts(product[dim], group.size) else list(counts),
    )
    call = ReduceScatterCall(
        device=a.device,
        batch=folding.batch,
        m=folding.m,
        n=folding.n,
        k=folding.k,
        dtype=a.dtype,
        out_dtype=out_dtype,
        alpha=alpha,
        has_bias=bias is not None,
        batch_invariant=group._team.settings.batch_invariant,
        group=group,
        axis=folding.axis,
        counts=folding.counts,
        average=op == "avg",
        wire_dtype=wire_dtype,
        network_dtype=network_dtype,
        signature=signature,
    )
    return call, folding


def _select(call: ReduceScatterCall) -> tuple[dispatch.Explanation, bool]:
    """The choice, and whether its kernel runs within each node rather than on the whole group."""
    team = call.group._team
    choice = dispatch.choose(_NAME, team.target, call)
    if team.node is None or not team.node_by_node or choice.kernel is not NetworkReduceScatter:
        return choice, False
    inner = dispatch.choose(_NAME, team.node._team.target, replace(call, group=team.node))
    transport = f"{inner.transport} within a node, {choice.transport} between nodes"
    return replace(inner, transport=transport), True


def _explain(group: Group, counts: Any, **others: Any) -> dispatch.Explanation:
    _check_group(group)
    counts = None if counts is None else shapes.as_counts(counts)
    return _select(_check(group=group, counts=counts, **others)[0])[0]


def _kernel(call: ReduceScatterCall) -> Kernel:
    team = call.group._team
    choice, by_node = _select(call)
    chosen = dispatch.permitted(choice, team.settings.strict)
    name = None if by_node else chosen.__qualname__  # nodes may differ in their GPUs
    call = replace(call, signature=faults.extend(call.signature, kernel=name))
    if not math.prod(call.shape):
        return lambda *tensors: team.meet(call.signature)
    if by_node:
        return AcrossNodes(call, matmul_reduce_scatter)
    if issubclass(chosen, LinkKernel):
        return in_windows(chosen, call)
    kernel: Kernel = chosen(call)
    if isinstance(kernel, Collective):
        return kernel

    def meet_and_run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        team.meet(call.signature)
        kernel(a, b, bias, out)

    return meet_and_run


@dispatch.explained_by(_explain)
def matmul_reduce_scatter(
    a: Any,
    b: Any,
    group: Group,
    *,
    scatter_dim: int = -2,
    counts: Sequence[int] | None = None,
    op: str = "sum",
    alpha: float | complex = 1.0,
    bias: Any = None,
    out: Any = None,
    wire_dtype: Any = None,
    out_dtype: Any = None,
) -> Any:
    """Return this rank's piece of `alpha * op_over_ranks(a @ b) + bias`.

    Every rank of the group must make the same call, though K and the strides may differ.

    Args:
        a: `[..., M, K]`, with any strides.
        b: `[K, N]` or `[..., K, N]`. Pass a weight stored `[N, K]` as `weight.T`.
        scatter_dim: The dimension of the product that is shared out.
        counts: Each rank's share of it; by default what `torch.chunk` gives.
        op: "sum" or "avg".
        bias: The whole `[N]`, the same on every rank. It is added once.
        out: Where to put the result. It must not overlap an input.
        wire_dtype: What each rank's partial is rounded to; by default the result's dtype.
        out_dtype: The result's dtype; by default the operands'.
    """
    _check_group(group)
    team = group._team
    split = None if counts is None else shapes.as_counts(counts)
    options = (scatter_dim, split, op, alpha, wire_dtype, out_dtype)

    def run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        key = (traits(a), traits(b), traits(bias), options, REGISTRY.version)
        plan = find(team.plans, key)
        if plan is None:
            call, folding = _check(a, b, bias, group, *options)
            plan = keep(team.plans, key, Plan(call, folding, group.rank, _kernel(call)))
        result = plan.result(a, b, bias, out)
        try:
            team.run(plan.run, a, b, bias, result)
        except SharingError as error:
            team.fall_back(str(error), warn=True)
            return run(a, b, bias, out)
        except faults.FAULTS:
            result.fill_(math.nan)
            raise
        return result

    if arrays.plain(a, b, bias, out):
        return run(a, b, bias, out)
    return arrays.adapt(run, a, b, bias, out)
