"""What the reduce-scatter, the all-reduce and their norms share: check, select, run."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from distmm.comm import faults
from distmm.comm.group import Group
from distmm.jit import survey
from distmm.kernels.call import AllReduceCall, ReduceScatterCall, accumulator
from distmm.kernels.collective import Collective, LinkKernel, after_barrier
from distmm.kernels.network import NetworkReduceScatter
from distmm.kernels.windows import in_windows
from distmm.ops import arguments, arrays, dispatch, routing, shapes
from distmm.ops.across_nodes import AcrossNodes
from distmm.ops.arguments import dtype_name, traits
from distmm.ops.plan import Kernel, NormPlan, Plan, attempt, find, keep
from distmm.registry import REGISTRY
from distmm.splits import chunk_counts

Tensor = torch.Tensor

_OPTIONAL = ("residual", "norm_bias")


class Options(NamedTuple):
    """A call's arguments other than its arrays and its group, unchecked."""

    scatters: bool
    op: Any
    alpha: Any
    wire_dtype: Any
    out_dtype: Any
    scatter_dim: Any = None
    counts: shapes.Shape | None = None
    norms: bool = False
    norm: Any = None
    eps: Any = None


def check(
    group: Group,
    options: Options,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    **of_norm: Any,
) -> tuple[ReduceScatterCall, shapes.Folding]:
    group.check()
    arguments.check_operands(a, b, bias, group.device, "the group")
    arguments.check_scales(a, b, scale_a, scale_b)
    arguments.check_op(options.op)
    alpha = arguments.check_alpha(options.alpha, a.dtype)
    out_dtype = arguments.check_out_dtype(options.out_dtype, a.dtype)
    wire_dtype = arguments.check_dtype("wire_dtype", options.wire_dtype, a.dtype, out_dtype)
    network_dtype = accumulator(a.dtype) if options.wire_dtype is None else wire_dtype
    product = shapes.product_shape(tuple(a.shape), tuple(b.shape))
    dim = uneven = None
    if options.scatters:
        dim, counts = shapes.check_split(product, options.scatter_dim, options.counts, group.size)
        uneven = None if counts == chunk_counts(product[dim], group.size) else list(counts)
        folding = shapes.fold_scattered(tuple(a.shape), tuple(b.shape), dim, counts, group.rank)
        axis, counts = folding.axis, folding.counts
    else:
        folding = shapes.fold_local(tuple(a.shape), tuple(b.shape))
        axis, counts = shapes.split_of_sum(folding.batch, folding.m, group.size)
    arguments.check_bias(bias, folding.n, out_dtype)
    norm = None
    if options.norms:
        if dim == len(product) - 1:
            raise ValueError(
                f"scatter_dim is {options.scatter_dim}, which is N, but a norm needs whole rows"
            )
        norm = arguments.check_norm(
            options.norm, options.eps, a, folding.result, out_dtype, **of_norm
        )
    call = (ReduceScatterCall if options.scatters else AllReduceCall)(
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
        axis=axis,
        counts=counts,
        average=options.op == "avg",
        wire_dtype=wire_dtype,
        network_dtype=network_dtype,
        norm=norm,
        signature="",
    )
    signature = faults.signature(
        call=call.operation,
        shape=list(product),
        dtype=dtype_name(a.dtype),
        scatter_dim=dim,
        op=options.op,
        alpha=None if alpha == 1 else alpha,
        bias=None if bias is None else "given",
        out_dtype=None if out_dtype == a.dtype else dtype_name(out_dtype),
        wire_dtype=None if wire_dtype == out_dtype else dtype_name(wire_dtype),
        between_nodes=dtype_name(network_dtype) if group._team.node_by_node else None,
        b=None if folding.shared_b else "batched",
        norm=norm and f"{norm.kind} {norm.eps:g}",
        given=", ".join(name for name in _OPTIONAL if of_norm.get(name) is not None) or None,
        counts=uneven,
    )
    return replace(call, signature=signature), folding


def _select(call: ReduceScatterCall) -> tuple[dispatch.Explanation, bool]:
    """The choice, and whether its kernel runs within each node rather than on the whole group."""
    team = call.group._team
    choice = dispatch.choose(call.operation, team.target, call)
    if team.node is None or not team.node_by_node or choice.kernel is not NetworkReduceScatter:
        return choice, False
    inner = dispatch.choose(call.operation, team.node._team.target, replace(call, group=team.node))
    transport = f"{inner.transport} within a node, {choice.transport} between nodes"
    return replace(inner, transport=transport), True


def select(call: ReduceScatterCall) -> dispatch.Explanation:
    return _select(call)[0]


def take_options(scatters: bool, given: dict[str, Any]) -> Options:
    """Takes them out of a call's arguments, which leaves its arrays."""
    if given.get("counts") is not None:
        given["counts"] = shapes.as_counts(given["counts"])
    chosen = {name: given.pop(name) for name in Options._fields if name in given}
    return Options(scatters, norms="norm" in chosen, **chosen)


def explain(scatters: bool, group: Group, **given: Any) -> dispatch.Explanation:
    arguments.check_group(group)
    options = take_options(scatters, given)
    return select(check(group, options, **given)[0])


def kernel_for(call: ReduceScatterCall) -> Kernel:
    team = call.group._team
    choice, by_node = _select(call)
    chosen = dispatch.permitted(choice, team.settings.strict)
    name = None if by_node else chosen.__qualname__  # nodes may differ in their GPUs
    call = replace(call, signature=faults.extend(call.signature, kernel=name))
    if not math.prod(call.shape):
        return after_barrier(call, None)
    if by_node:
        across = AcrossNodes(call, _within_node)
        if survey.active():
            for inner in across.node_calls():
                kernel_for(inner)
        return across
    if issubclass(chosen, LinkKernel):
        return in_windows(chosen, call)
    kernel: Kernel = chosen(call)
    return kernel if isinstance(kernel, Collective) else after_barrier(call, kernel)


def _within_node(
    call: ReduceScatterCall, counts: shapes.Shape, a: Tensor, b: Tensor, **scales: Tensor
) -> Tensor:
    node = call.group._team.node
    assert node is not None
    options = Options(
        True, "sum", call.alpha, call.wire_dtype, call.network_dtype, call.axis, counts
    )
    return run(node, options, a, b, None, None, **scales)


def run(
    group: Group,
    options: Options,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
) -> Tensor:
    team = group._team
    key = (traits(a), traits(b), traits(bias), options, REGISTRY.version)
    if scale_a is not None or scale_b is not None:
        key += (traits(scale_a), traits(scale_b))  # type: ignore[assignment]
    plan = find(team.plans, key)
    fresh = plan is None
    if plan is None:
        call, folding = check(group, options, a, b, bias, scale_a, scale_b)
        plan = keep(team.plans, key, Plan(call, folding, group.rank, kernel_for(call)))
    if out is None:
        result: Tensor = plan.allocate()
    else:
        result = plan.result(out, a=a, b=b, bias=bias, scale_a=scale_a, scale_b=scale_b)
    if out is None and plan.direct:
        done = attempt(team, (result,), fresh, plan.kernel, (a, b, None, result))
    else:
        done = attempt(team, (result,), fresh, plan.run, (a, b, bias, result, scale_a, scale_b))
    return result if done else run(group, options, a, b, bias, out, scale_a, scale_b)


def run_norm(
    group: Group, options: Options, out: Any, residual: Tensor | None, **inputs: Any
) -> tuple[Tensor, Tensor]:
    team = group._team
    key = (*map(traits, inputs.values()), traits(residual), options, REGISTRY.version)
    plan = find(team.plans, key)
    fresh = plan is None
    if plan is None:
        call, folding = check(group, options, residual=residual, **inputs)
        plan = keep(team.plans, key, NormPlan(call, folding, group.rank, kernel_for(call)))
    normed, h = out or (None, None)
    in_place = h is not None and residual is not None and arguments.same_view(h, residual)
    h = plan.result(h, residual=None if in_place else residual, **inputs)
    normed = plan.result(normed, residual=residual, h=h, **inputs)

    def step() -> None:
        spare = in_place and team.rehearsing  # which must leave the residual as it is
        plan.run_norm(normed, residual, out=h.clone() if spare else h, **inputs)

    if attempt(team, (normed, h), fresh, step):
        return normed, h
    return run_norm(group, options, out, residual, **inputs)


_NORM_INPUTS = ("a", "b", "bias", "scale_a", "scale_b", "weight", "norm_bias")


def norm_of(group: Group, options: Options, out: Any, residual: Any, *others: Any) -> Any:
    """`run_norm` on any kind of array. `others` are in the order of `_NORM_INPUTS`."""
    inputs = dict(zip(_NORM_INPUTS, others, strict=True))
    if out is not None and not (isinstance(out, (list, tuple)) and len(out) == 2):
        raise TypeError(f"out must be a pair (y, h), not {type(out).__name__}")
    if arrays.plain(*others, residual, *(out or ())) and inputs["weight"] is not None:
        return run_norm(group, options, out, residual, **inputs)
    return route(group, options, out=out, residual=residual, **inputs)


def route(group: Group, options: Options, **given: Any) -> Any:
    """For a call that isn't plain."""
    lists = ("out",) if options.norms else ()
    if not routing.wanted(given):
        operation = run_norm if options.norms else run
        return routing.directly(partial(operation, group, options), lists, given)
    name, fields = "matmul_all_reduce", ["op", "alpha", "wire_dtype", "out_dtype"]
    if options.scatters:
        name, fields = "matmul_reduce_scatter", [*fields, "scatter_dim", "counts"]
    if options.norms:
        name, fields = f"{name}_norm", [*fields, "norm", "eps"]
    named = {field: getattr(options, field) for field in fields}
    return routing.call(name, {"group_name": group.name, **named}, given, lists)
