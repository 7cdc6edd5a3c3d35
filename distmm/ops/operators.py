"""The operations as `torch.ops.distmm.*`: their schemas, their kernels and their fake kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from distmm.comm import names
from distmm.comm.group import Group
from distmm.comm.start import init
from distmm.ops import (
    all_gather,
    arguments,
    gather_plan,
    gradients,
    matmul,
    ordering,
    reduction,
    shapes,
)

Tensor = torch.Tensor
Arguments = dict[str, Any]

_PRODUCT = "Scalar alpha=1.0, Tensor? bias=None, ScalarType? out_dtype=None"
_SCALES = "Tensor? scale_a=None, Tensor? scale_b=None"
_OPERANDS = "Tensor a, Tensor b, str group_name"
_SUM = f'str op="sum", {_PRODUCT}, ScalarType? wire_dtype=None, {_SCALES}'
_SCATTER = "int scatter_dim=-2, SymInt[]? counts=None"
_NORM = (
    'Tensor weight, str norm="rms", float eps=1e-06, Tensor? residual=None, Tensor? norm_bias=None'
)


def _group(name: str, device: torch.device) -> Group:
    found = names.resolve(name)
    return found if isinstance(found, Group) else init(found, device=device)


def _matmul(alpha: Any, out_dtype: Any, batch_invariant: bool, **others: Any) -> Tensor:
    return matmul.run((alpha, out_dtype, batch_invariant), out=None, **others)


def _fake_matmul(a: Tensor, b: Tensor, out_dtype: Any, **_: Any) -> Tensor:
    return _empty(a, shapes.product_shape(tuple(a.shape), tuple(b.shape)), out_dtype)


def _reduce(group_name: str, **given: Any) -> Any:
    group = _group(group_name, given["a"].device)
    options = reduction.take_options("scatter_dim" in given, given)
    return (reduction.run_norm if options.norms else reduction.run)(
        group, options, out=None, **given
    )


def _fake_reduce(a: Tensor, b: Tensor, group_name: str, out_dtype: Any, **others: Any) -> Any:
    shape = shapes.product_shape(tuple(a.shape), tuple(b.shape))
    if "scatter_dim" in others:
        rank, size = names.place(group_name)
        dim, counts = shapes.check_split(shape, others["scatter_dim"], others["counts"], size)
        shape = (*shape[:dim], counts[rank], *shape[dim + 1 :])
    result = _empty(a, shape, out_dtype)
    return (result, torch.empty_like(result)) if "norm" in others else result


def _gather(group_name: str, **given: Any) -> Any:
    group = _group(group_name, given["a"].device)
    if given["counts"] is not None:
        given["counts"] = tuple(given["counts"])
    options = gather_plan.Options(*(given.pop(name) for name in gather_plan.Options._fields))
    results = all_gather.run(group, options, out=None, **given)
    return [*results[0], results[1]] if options.return_gathered else results


def _fake_gather(a: Tensor, b: list[Tensor], group_name: str, **others: Any) -> list[Tensor]:
    own = tuple(a.shape)
    dim, counts = shapes.check_gather(
        own, others["gather_dim"], others["counts"], *names.place(group_name)
    )
    gathered = a.new_empty((*own[:dim], sum(counts), *own[dim + 1 :]))
    results = [_fake_matmul(gathered, weight, others["out_dtype"]) for weight in b]
    return [*results, gathered] if others["return_gathered"] else results


def _empty(a: Tensor, shape: shapes.Shape, out_dtype: Any) -> Tensor:
    return a.new_empty(shape, dtype=arguments.check_out_dtype(out_dtype, a.dtype))


def _define(
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    gradient: type[gradients.Gradient],
) -> None:
    """`kernel` and `fake` get every argument by name."""
    parameters = torch._C.parse_schema(name + schema).arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    collective = "group_name" in defaults

    def by_name(function: Callable[..., Any], *values: Any) -> Any:
        # The dispatcher leaves out trailing arguments that equal their defaults.
        return function(**defaults | dict(zip(defaults, values, strict=False)))

    def fake_kernel(*values: Any) -> Any:
        if collective:
            ordering.save_traced_node()
        return by_name(fake, *values)

    operator = torch.library.custom_op(
        f"distmm::{name}", partial(by_name, kernel), mutates_args=(), schema=schema
    )
    operator.register_fake(fake_kernel)
    gradients.register(operator, tuple(defaults), gradient)
    if collective:
        ordering.keep_in_order(f"distmm::{name}", operator)


_define(
    "matmul",
    f"(Tensor a, Tensor b, {_PRODUCT}, {_SCALES}, bool batch_invariant=False, bool strict=False)"
    " -> Tensor",
    _matmul,
    _fake_matmul,
    gradients.OfMatmul,
)
for _name, _schema in {
    "matmul_reduce_scatter": f"({_OPERANDS}, {_SCATTER}, {_SUM}) -> Tensor",
    "matmul_all_reduce": f"({_OPERANDS}, {_SUM}) -> Tensor",
    "matmul_reduce_scatter_norm": f"({_OPERANDS}, {_NORM}, {_SCATTER}, {_SUM}) -> (Tensor, Tensor)",
    "matmul_all_reduce_norm": f"({_OPERANDS}, {_NORM}, {_SUM}) -> (Tensor, Tensor)",
}.items():
    _define(_name, _schema, _reduce, _fake_reduce, gradients.OfReduction)
# Autograd doesn't follow a list that may hold None, so `bias` and `scale_b` are whole or None.
_define(
    "all_gather_matmul",
    "(Tensor a, Tensor[] b, str group_name, int gather_dim=-2, SymInt[]? counts=None, "
    "bool return_gathered=False, Scalar alpha=1.0, Tensor[]? bias=None, "
    "ScalarType? out_dtype=None, Tensor? scale_a=None, Tensor[]? scale_b=None) -> Tensor[]",
    _gather,
    _fake_gather,
    gradients.OfGather,
)
