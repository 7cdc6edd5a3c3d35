"""Takes a call that autograd, autocast or a tracer must see to its `torch.library` operator."""

from collections.abc import Callable
from typing import Any

import torch

from distmm.ops import arguments, arrays, shapes

Tensor = torch.Tensor

_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)


def wanted(given: dict[str, Any]) -> bool:
    """Whether a call on these arrays needs its operator."""
    if not isinstance(given["a"], Tensor):
        return False
    traced = torch.compiler.is_compiling() or arrays.dispatch_modes() > 0
    if traced or any(map(arrays.wrapped, arrays.leaves(list(given.values())))):
        return True
    return tracked(given) or (given["out"] is None and arrays.autocasting())


def tracked(given: dict[str, Any]) -> bool:
    """Whether autograd follows any of these arrays."""
    leaves = arrays.leaves(list(given.values()))
    return torch.is_grad_enabled() and any(
        isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves
    )


def directly(run: Callable[..., Any], lists: tuple[str, ...], given: dict[str, Any]) -> Any:
    """For a call that needs no operator, or has none."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(arrays.adapt)(run, lists, **given)
    return arrays.adapt(run, lists, **given)


def call(
    name: str, options: dict[str, Any], given: dict[str, Any], lists: tuple[str, ...] = ()
) -> Any:
    """The operator's results. `options` and `given` are by name, and may leave out defaults."""
    tensors = arrays.as_tensors(given, lists, for_operator=True)
    out = tensors.pop("out", None)
    if out is None:
        options = autocast(tensors, options)
    elif tracked(given):
        raise ValueError("out can't be used with tensors that require gradients")
    a = tensors["a"]
    for b in arrays.leaves(tensors["b"]):
        arguments.check_operands(a, b, None, a.device, "a")
    present = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    results = getattr(torch.ops.distmm, name).default(**present, **_typed(options, a.dtype))
    if out is None:
        return results
    if isinstance(results, Tensor):
        return _deliver(results, out)
    outs = [*out, *[None] * (len(results) - len(out))]
    return type(results)([_deliver(*pair) for pair in zip(results, outs, strict=True)])


def autocast(tensors: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Casts `tensors` in place as `torch.addmm` would have them, and returns the new options."""
    a = tensors["a"]
    if a.dtype not in _AUTOCAST or a.device.type not in ("cpu", "cuda"):
        return options
    if not torch.is_autocast_enabled(a.device.type):
        return options
    narrow = torch.get_autocast_dtype(a.device.type)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(narrow) if tensor.dtype in _AUTOCAST else tensor

    residual = tensors.get("residual")
    if options.get("out_dtype") is None and residual is not None and residual.dtype != narrow:
        # The sum is promoted, as in `a @ b + residual`, but the partials stay narrow.
        wire_dtype = options.get("wire_dtype")
        wire_dtype = narrow if wire_dtype is None else wire_dtype
        options = {**options, "out_dtype": torch.float32, "wire_dtype": wire_dtype}
    for name in ("a", "b", "bias") if options.get("out_dtype") is None else ("a", "b"):
        if tensors.get(name) is not None:
            tensors[name] = arrays.map_leaves(cast, tensors[name])
    return options


def _typed(options: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """As the schemas have them. The dispatcher would refuse NumPy's types, and in its own words."""
    typed = {}
    for name, value in options.items():
        if name in ("scatter_dim", "gather_dim"):
            value = shapes.integer(name, value)
        elif name in ("out_dtype", "wire_dtype") and value is not None:
            value = arguments.check_dtype(name, value, dtype, dtype)
        elif name == "alpha":
            value = arguments.check_alpha(value, dtype)
        elif name == "op":
            arguments.check_op(value)
        elif name == "eps":
            value = arguments.check_norm_options(options["norm"], value)
        typed[name] = value
    return typed


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    arguments.check_out_form(out, result.shape, result.dtype, result.device)
    return out.copy_(result)
