"""Each operation as `torch.ops.distmm.<name>`: its schema, kernel, fake kernel and FLOP count."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from distmm.comm import names
from distmm.comm.start import group_named
from distmm.core import checks
from distmm.core.operation import Given, Operation
from distmm.core.plan import run
from distmm.torch_ops import autograd, ordering

_names: dict[type[Operation], list[str]] = {}  # of each operator's parameters


def call(operation: type[Operation], given: Given) -> list[Tensor]:
    """`given` is in the operator's form."""
    operator = getattr(torch.ops.distmm, operation.name + operation.suffix).default
    if operation.reads_out:
        operator(given["out"], *values_of(operation, given))
        return [given["out"]]
    results = operator(*values_of(operation, given))
    return [results] if isinstance(results, Tensor) else list(results)


def _parameters(operation: type[Operation]) -> list[tuple[str, Any]]:
    return [(name, kind) for name, kind in operation.arguments.items() if not kind or kind.schema]


def values_of(operation: type[Operation], given: Given) -> list[Any]:
    return [given[name] if kind else given[name].name for name, kind in _parameters(operation)]


def by_name(operation: type[Operation], values: Any) -> Given:
    # The dispatcher leaves out trailing arguments that equal their defaults.
    return operation.defaults | dict(zip(_names[operation], values, strict=False))


def parameters_of(operation: type[Operation]) -> str:
    """As a schema has them."""
    parameters = []
    for name, kind in _parameters(operation):
        parameter = f"{kind.schema} {name}" if kind else "str group_name"
        if kind and name in operation.defaults:
            default = operation.defaults[name]
            parameter += f"={json.dumps(default) if isinstance(default, str) else default}"
        parameters.append(parameter)
    return ", ".join(parameters)


# These take what `by_name` gives, which has the group's name for the group.


def run_named(operation: type[Operation], given: Given) -> list[Tensor]:
    if operation.collective:
        given["group"] = group_named(given["group"], given[operation.lead].device)
    return run(operation, given)


def new_results(operation: type[Operation], given: Given) -> list[Tensor]:
    results = _checked(operation, given).results
    return [given[operation.lead].new_empty(x.shape, dtype=x.dtype) for x in results]


def flops_of(operation: type[Operation], given: Given) -> int:
    return sum(product.flops for product in _checked(operation, given).products)


def _checked(operation: type[Operation], given: Given) -> Operation:
    checks.check_arrays(operation.arrays, given, None)
    place = names.place(given["group"]) if operation.collective else (0, 1)
    return operation(given, *place)


def define(operation: type[Operation]) -> None:
    _names[operation] = [name for name, _ in _parameters(operation)]
    if operation.reads_out:
        return _define_in_place(operation)

    def returned(results: list[Tensor]) -> Any:
        return results if operation.returns == "Tensor[]" else operation.pack({}, results)

    def kernel(*values: Any) -> Any:
        return returned(run_named(operation, by_name(operation, values)))

    def fake(*values: Any) -> Any:
        if operation.collective:
            ordering.note_traced(operator)
        return returned(new_results(operation, by_name(operation, values)))

    def flops(*values: Any, out_val: Any) -> int:
        return flops_of(operation, by_name(operation, values))

    name = f"distmm::{operation.name}{operation.suffix}"
    schema = f"({parameters_of(operation)}) -> {operation.returns}"
    operator = torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    _count_flops(operation, flops)
    autograd.register(operator, operation, _names[operation])
    if operation.collective:
        ordering.keep_in_order(name, operator)


def _define_in_place(operation: type[Operation]) -> None:
    def kernel(total: Tensor, *values: Any) -> None:
        run_named(operation, by_name(operation, values) | {"out": total})

    def fake(total: Tensor, *values: Any) -> None:
        (result,) = new_results(operation, by_name(operation, values))
        checks.check_out(total, result.shape, result.dtype, result.device)

    name = f"distmm::{operation.name}{operation.suffix}"
    schema = f"(Tensor(a!) total, {parameters_of(operation)}) -> ()"
    torch.library.custom_op(name, kernel, mutates_args=["total"], schema=schema).register_fake(fake)
    _count_flops(operation, lambda _, *x, out_val: flops_of(operation, by_name(operation, x)))


def _count_flops(operation: type[Operation], formula: Any) -> None:
    packet = getattr(torch.ops.distmm, operation.name + operation.suffix)
    register_flop_formula(packet, get_raw=True)(formula)
