"""`matmul`."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from distmm.group.devices import describe
from distmm.kernels.call import MatmulCall
from distmm.ops import arguments, arrays, dispatch, shapes
from distmm.ops.arguments import traits
from distmm.ops.plan import Plan, find, keep
from distmm.registry import REGISTRY

Tensor = torch.Tensor

_plans: dict[Hashable, Plan] = {}


def _check(
    a: Tensor, b: Tensor, bias: Tensor | None, alpha: Any, out_dtype: Any, batch_invariant: bool
) -> tuple[MatmulCall, shapes.Folding]:
    arguments.check_operands(a, b, bias, a.device, "a")
    folding = shapes.fold_local(tuple(a.shape), tuple(b.shape))
    out_dtype = arguments.check_dtype("out_dtype", out_dtype, a.dtype, a.dtype)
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
    )
    return call, folding


def _select(call: MatmulCall) -> dispatch.Explanation:
    return dispatch.choose("matmul", describe(call.device), call)


def _explain(strict: bool, **others: Any) -> dispatch.Explanation:
    return _select(_check(**others)[0])


def _plan(call: MatmulCall, folding: shapes.Folding, strict: bool) -> Plan:
    kernel = dispatch.permitted(_select(call), strict)
    return Plan(call, folding, 0, kernel(call) if math.prod(call.shape) else lambda *tensors: None)


@dispatch.explained_by(_explain)
def matmul(
    a: Any,
    b: Any,
    *,
    alpha: float | complex = 1.0,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    strict: bool = False,
) -> Any:
    """Return `alpha * a @ b + bias`, on one device.

    Args:
        a: `[..., M, K]`, with any strides.
        b: `[K, N]` or `[..., K, N]`. Pass a weight stored `[N, K]` as `weight.T`.
        bias: `[N]`.
        out: Where to put the result. It must not overlap an input.
        out_dtype: The result's dtype; by default the operands'.
        batch_invariant: Make a row's bits independent of M.
        strict: Raise `FallbackError` where the call would not take distmm's own GPU kernel.
    """

    def run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        options = (alpha, out_dtype, batch_invariant)
        key = (traits(a), traits(b), traits(bias), options, strict, REGISTRY.version)
        plan = find(_plans, key) or keep(_plans, key, _plan(*_check(a, b, bias, *options), strict))
        result = plan.result(a, b, bias, out)
        plan.run(a, b, bias, result)
        return result

    if arrays.plain(a, b, bias, out):
        return run(a, b, bias, out)
    return arrays.adapt(run, a, b, bias, out)
