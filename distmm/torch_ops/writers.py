"""A call with a writer, as operators: the writer may change any array in its `params`.

`<name>_with_writer` is what a graph first holds. It decomposes into the allocation of the results
and `<name>_into`, which mutates those and the arrays, so that the compiler copies neither. An
operator that mutates can't have an effect. So a collective's is tied between two calls of
`in_turn`, which do nothing but have one; see ordering.py.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from distmm.core.operation import Given, Operation
from distmm.core.writer import Writer, unpacked
from distmm.torch_ops import operators, ordering

# `members` names the params in order, each after a letter: for an array, a number or None.
_WRITER = "Tensor(a!)[] arrays, Scalar[] numbers, str writer, str members"
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)

_library = torch.library.Library("distmm", "FRAGMENT")


@torch.library.custom_op("distmm::in_turn", mutates_args=())
def _in_turn(after: Tensor) -> Tensor:
    return after.new_empty(1, dtype=torch.uint8)


@_in_turn.register_fake
def _(after: Tensor) -> Tensor:
    ordering.note_traced(_in_turn)
    return after.new_empty(1, dtype=torch.uint8)


ordering.keep_in_order("distmm::in_turn", _in_turn)


def takes(writer: Any) -> bool:
    """Whether the operators can. They take no arrays but torch's."""
    return isinstance(writer, Writer) and all(
        isinstance(name, str) and (x is None or isinstance(x, (Tensor, *_NUMBERS)))
        for name, x in writer.params.items()
    )


def call(operation: type[Operation], given: Given) -> list[Tensor]:
    """`given` is in the operator's form."""
    writer, arrays, numbers, members = given["writer"], [], [], []
    for name, value in writer.params.items():
        if isinstance(value, Tensor):
            arrays.append(value.detach() if value.requires_grad else value)
        elif value is not None:
            numbers.append(value)
        members.append(("a" if isinstance(value, Tensor) else "-" if value is None else "n") + name)
    operator = getattr(torch.ops.distmm, f"{operation.name}_with_writer").default
    values = operators.values_of(operation, given)
    return list(operator(arrays, numbers, writer._packed, ",".join(members), *values))


def define(operation: type[Operation]) -> None:
    def by_name(arrays: Any, numbers: Any, writer: str, members: str, *values: Any) -> Given:
        kinds = {"a": iter(arrays), "n": iter(numbers), "-": iter(())}
        params = {x[1:]: next(kinds[x[0]], None) for x in members.split(",") if x}
        return operators.by_name(operation, values) | {"writer": unpacked(writer, params)}

    def whole(*values: Any) -> list[Tensor]:
        given = by_name(*values)
        results = operators.new_results(operation, given)
        turn = _in_turn(given["a"]) if operation.collective else None
        into(results, turn, *values)
        if turn is not None:
            _in_turn(turn)
        return results

    def kernel(results: list[Tensor], turn: Tensor | None, *values: Any) -> None:
        given = by_name(*values)
        outs = results[: len(operation.outs(given))]
        given["out"] = outs[0] if operation.returns == "Tensor" else outs
        for result, made in zip(results, operators.run_named(operation, given), strict=True):
            if made is not result:  # `out` has no place for it
                result.copy_(made)

    def flops(results: Any, turn: Any, *values: Any, out_val: Any) -> int:
        return operators.flops_of(operation, by_name(*values))

    parameters, name = f"{_WRITER}, {operators.parameters_of(operation)}", f"{operation.name}_into"
    schema = f"(Tensor(b!)[] results, Tensor(c!)? turn, {parameters}) -> ()"
    mutated = ("results", "turn", "arrays")
    into = torch.library.custom_op(f"distmm::{name}", kernel, mutates_args=mutated, schema=schema)
    register_flop_formula(getattr(torch.ops.distmm, name), get_raw=True)(flops)
    _library.define(f"{operation.name}_with_writer({parameters}) -> Tensor[]")
    _library.impl(f"{operation.name}_with_writer", whole, "CompositeImplicitAutograd")
