"""`matmul`."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from distmm.comm.devices import describe
from distmm.kernels.call import MatmulCall, WriterCode
from distmm.ops import arguments, arrays, dispatch, routing, shapes
from distmm.ops.arguments import traits
from distmm.ops.plan import Kernel, Plan, find, keep
from distmm.ops.writer import Writer, code_of, params_of
from distmm.registry import REGISTRY

Tensor = torch.Tensor

_plans: dict[Hashable, Plan] = {}


def check(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    alpha: Any,
    out_dtype: Any,
    batch_invariant: bool,
    writer: WriterCode | None = None,
) -> tuple[MatmulCall, shapes.Folding]:
    arguments.check_operands(a, b, bias, a.device, "a")
    folding = shapes.fold_local(tuple(a.shape), tuple(b.shape))
    arguments.check_scales(a, b, scale_a, scale_b)
    out_dtype = arguments.check_out_dtype(out_dtype, a.dtype)
    arguments.check_bias(bias, folding.n, out_dtype)
    call = MatmulCall(
        device=a.device,
        batch=folding.batch,
        m=folding.m,
        n=folding.n,
        k=folding.k,
        dtype=a.dtype,
        out_dtype=out_dtype,
        alpha=arguments.check_alpha(alpha, a.dtype),
        has_bias=bias is not None,
        batch_invariant=bool(batch_invariant),
        writer=writer,
    )
    return call, folding


def select(call: MatmulCall) -> dispatch.Explanation:
    return dispatch.choose("matmul", describe(call.device), call)


def _explain(strict: bool, writer: Writer | None, **others: Any) -> dispatch.Explanation:
    return select(check(**others, writer=code_of(writer))[0])


def kernel_for(call: MatmulCall, strict: bool) -> Kernel:
    chosen = dispatch.permitted(select(call), strict)
    kernel: Kernel = chosen(call) if math.prod(call.shape) else lambda *tensors, **named: None
    return kernel


def run(
    options: tuple[Any, Any, bool],
    strict: bool,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    writer: Writer | None = None,
) -> Tensor:
    """`options` are `alpha`, `out_dtype` and `batch_invariant`."""
    code = code_of(writer)
    key = (traits(a), traits(b), traits(bias), options, code, strict, REGISTRY.version)
    if scale_a is not None or scale_b is not None:
        key += (traits(scale_a), traits(scale_b))  # type: ignore[assignment]
    plan = find(_plans, key)
    if plan is None:
        call, folding = check(a, b, bias, scale_a, scale_b, *options, code)
        plan = keep(_plans, key, Plan(call, folding, 0, kernel_for(call, strict)))
    if out is None and writer is None and plan.direct:
        result: Tensor = plan.allocate()
        plan.kernel(a, b, None, result)
        return result
    result = plan.result(out, a=a, b=b, bias=bias, scale_a=scale_a, scale_b=scale_b)
    if writer is None:
        plan.run(a, b, bias, result, scale_a, scale_b)
    else:
        plan.run(a, b, bias, result, scale_a, scale_b, params=params_of(writer, a.device))
    return result


@dispatch.explained_by(_explain)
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
    options = (alpha, out_dtype, batch_invariant)
    if arrays.plain(a, b, bias, out, scale_a, scale_b):
        return run(options, strict, a, b, bias, out, scale_a, scale_b, writer)
    given = {"a": a, "b": b, "bias": bias, "out": out, "scale_a": scale_a, "scale_b": scale_b}
    if writer is not None and routing.tracked(given):
        raise ValueError("writer can't be used with tensors that require gradients")
    if writer is not None or not routing.wanted(given):
        return routing.directly(partial(run, options, strict, writer=writer), (), given)
    flags = {"batch_invariant": bool(batch_invariant), "strict": bool(strict)}
    return routing.call("matmul", {"alpha": alpha, "out_dtype": out_dtype, **flags}, given)
