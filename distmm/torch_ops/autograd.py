"""Joins an operation's `Gradient` to autograd, for eager calls and for its operator."""

from collections.abc import Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from distmm.core.arrays import leaves, map_leaves
from distmm.core.operation import Given, Operation
from distmm.core.plan import run
from distmm.kernels.call import FP8, dtype_name
from distmm.torch_ops import checkpoints

_requires_grad = attrgetter("requires_grad")


class Gradient:
    """One call's backward pass. docs/training.md states the rules that all of them follow.

    It is made on every forward call, so it only takes notes there. `given` is in the operator's
    form, with the group's name for the group.
    """

    zeros: ClassVar[bool] = False  # whether a result that got no gradient gets zeros, or None
    # What arrived in a pipeline's pass for the inputs, until its pass for the weights.
    arrived: Sequence[Any] = ()

    def __init__(self, given: Given, results: list[Tensor]) -> None:
        self.alpha = given["alpha"].conjugate()
        self.dtype, self.a_shape = given["a"].dtype, given["a"].shape

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        raise NotImplementedError

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        """The gradients of the arguments that `needs` marks, by name."""
        raise NotImplementedError


def register(operator: Any, operation: type[Operation], parameters: list[str]) -> None:
    def of_forward(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _set_up(ctx, operation, dict(zip(parameters, inputs, strict=True)), leaves(output))
        ctx.checkpoint = checkpoints.traced_checkpoint()

    def of_backward(ctx: Any, *arriving: Any) -> tuple[Any, ...]:
        requires = dict(zip(parameters, ctx.needs_input_grad, strict=False))
        by_aot = not torch.compiler.is_dynamo_compiling()
        with checkpoints.backward_of(ctx.checkpoint) if by_aot else nullcontext():
            found = _backward(ctx, requires, arriving[0] if type(arriving[0]) is list else arriving)
        return tuple(map(found.get, requires))

    operator.register_autograd(of_backward, setup_context=of_forward)


def run_tracked(operation: type[Operation], given: Given) -> list[Tensor]:
    """As the operator, in a third of its time."""
    given = operation.for_operator(operation.converted(given))
    tensors = leaves(operation.arrays_and_out_in(given))
    return list(_apply(operation, given, *tensors))


class Distmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: type[Operation], given: Given, *_: Tensor) -> Any:
        results = run(operation, given)
        if operation.collective:
            given["group"] = given["group"].name
        _set_up(ctx, operation, given, results)
        ctx.requires = {
            name: [*map(_requires_grad, x)] if type(x) is list else x.requires_grad
            for name in operation.arrays
            if (x := given[name]) is not None
        }
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> Any:
        found = _backward(ctx, ctx.requires, arriving)
        each: list[Any] = []
        for name, flags in ctx.requires.items():
            each += found[name] if type(flags) is list else [found.get(name)]
        return None, None, *each


# Without the slow wrapper that serves torch.func.
_apply: Any = super(torch.autograd.Function, Distmm).apply


def refuse_transforms(operation: type[Operation], tensors: list[Tensor], allowed: bool) -> None:
    """`vmap` may be `allowed`, but never a derivative of torch.func's or a forward-mode one."""
    wrapped = [x for x in tensors if _functorch.is_functorch_wrapped_tensor(x)]
    if wrapped and (not allowed or any(map(_functorch.is_gradtrackingtensor, wrapped))):
        raise NotImplementedError(
            f"{operation.name} doesn't work under vmap or another transform of torch.func; pass "
            "the batch as leading dimensions of a, and take gradients with torch.autograd"
        )
    duals = map(forward_ad.unpack_dual, tensors if forward_ad._current_level >= 0 else ())
    if any(dual.tangent is not None for dual in duals):
        raise NotImplementedError(f"{operation.name} has no forward-mode derivative")


def _set_up(ctx: Any, operation: type[Operation], given: Given, results: list[Tensor]) -> None:
    b = given[operation.weight]
    if FP8 in ([x.dtype for x in b] if type(b) is list else (b.dtype,)):
        name = next(x for x in operation.arrays if any(map(_requires_grad, leaves(given[x]))))
        raise ValueError(
            f"{name} requires gradients, but a product of {dtype_name(FP8)} operands has none; "
            "detach it, or call under torch.no_grad()"
        )
    ctx.arrays = operation.arrays
    ctx.gradient = gradient = operation.gradient(given, results)
    ctx.save_for_backward(*gradient.saved(given, results))
    ctx.set_materialize_grads(gradient.zeros)


def _backward(ctx: Any, requires: Given, arriving: Sequence[Any]) -> Given:
    """`requires` is `ctx.needs_input_grad` by name, in the same order."""
    gradient: Gradient = ctx.gradient
    absent = dict.fromkeys(ctx.arrays, False)
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, which drops what isn't wanted
        return gradient(absent | requires, ctx.saved_tensors, *arriving)
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    wanted = {
        name: map_leaves(lambda flag: flag and _is_wanted(next(nodes)), flags)
        for name, flags in requires.items()
    }
    if wanted != requires and _weights_follow(ctx):
        gradient.arrived = arriving
    else:  # torch 2.11's pipelining brings back the sum of what arrived at several results
        arriving, gradient.arrived = gradient.arrived or arriving, ()
    return gradient(absent | wanted, ctx.saved_tensors, *arriving)


def _is_wanted(node: Any) -> bool:
    """`needs_input_grad` ignores the `inputs` of the running pass, but the engine doesn't."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf that `autograd.grad` returns
        return True


def _weights_follow(ctx: Any) -> bool:
    """Whether torch's pipelining notes what arrives, to bring it again for the weights.

    Any other second pass may bring other values, on some ranks or all, and so must gather anew.
    """
    with ctx.register_prehook(lambda _: None) as handle:
        hooks = handle.hooks_dict_ref().values()
        return any("stage_backward_input" in getattr(hook, "__qualname__", "") for hook in hooks)
