"""torch's styles, which still shard the parameters and take every call that isn't fused."""

import traceback
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, parallel
from torch.nn.modules import module as everywhere

from distmm.comm import names
from distmm.core import fallbacks
from distmm.nn import fused

Layouts = tuple[Placement, ...]

# Attributes: of our linear layers, of those that a gather has multiplied for, of a gathered input.
_ROLE, _AWAITED, _READY = "_distmm_role", "_distmm_awaited", "_distmm_ready"
# The hooks of torch's counters, which read no values. One rank may have them alone.
_COUNTERS = ("torch.utils.module_tracker", "torch.distributed._tools", "torch.autograd.graph")

_UNFIT = "no fused operation takes its layouts, dtypes or kinds of tensor"
_WASTED = (
    "the product that came with the gather is lost, since the layer got another input, ran twice "
    "or within a checkpoint, or its input, parameters, autocast or gradient mode changed"
)


class _Role(NamedTuple):
    mesh: DeviceMesh
    group_name: str
    fall_back: fallbacks.FallBack
    layouts: Layouts = ()
    forward: Callable[..., Any] | None = None
    hooks: tuple[Any, ...] = ()  # the style's own, before and after the forward pass


class ColwiseParallel(parallel.ColwiseParallel):
    """As torch's, but an input that is sharded by rows is gathered within the matmul."""

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Layouts, desired: Layouts, mod: nn.Module, inputs: Any, mesh: DeviceMesh
    ) -> Any:
        if _will_run_ours(mod):
            role, x = getattr(mod, _ROLE), _as_dtensor(inputs[0], mesh, input_layouts)
            after = mod._forward_hooks, everywhere._global_forward_hooks
            backward = mod._backward_hooks, everywhere._global_backward_hooks
            if input_layouts == desired:
                return x
            if _hooks(mod._forward_pre_hooks)[-1] is not role.hooks[0]:
                role.fall_back("a forward pre-hook must see its whole input before the matmul")
            elif len(_hooks(*after, *backward)) == 1:  # nothing else sees that it is still sharded
                return x
            elif (whole := _gather_ahead(x, [mod], role)) is not None:
                return whole
        return parallel.ColwiseParallel._prepare_input_fn(input_layouts, desired, mod, inputs, mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module = super()._apply(module, device_mesh)
        return _take_over(module, device_mesh, self.input_layouts, _colwise_forward)


class RowwiseParallel(parallel.RowwiseParallel):
    """As torch's, but the reduce-scatter or the all-reduce happens within the matmul."""

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Layouts, desired: Layouts, mod: nn.Module, inputs: Any, mesh: DeviceMesh
    ) -> Any:
        _will_run_ours(mod)
        return parallel.RowwiseParallel._prepare_input_fn(input_layouts, desired, mod, inputs, mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module = super()._apply(module, device_mesh)
        return _take_over(module, device_mesh, self.output_layouts, _rowwise_forward)


class PrepareModuleInput(parallel.PrepareModuleInput):
    """As torch's, but a gather of rows is left to one fused call for the module's column layers.

    The module still gets the whole input. Each such layer that is given it finds its output ready.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        role = _role(module, device_mesh)

        def prepare(called: nn.Module, inputs: Any, keywords: Any = None) -> Any:
            # torch passes the mesh on unread, so the module can go in its place. It may be a copy.
            mesh = called, role
            if keywords is None:
                return self._prepare_input_fn(inputs, mesh)  # type: ignore[no-untyped-call]
            return self._prepare_input_kwarg_fn(inputs, keywords, mesh)  # type: ignore[no-untyped-call]

        module.register_forward_pre_hook(prepare, with_kwargs=self.with_kwargs)
        return module

    def _prepare_input_arg(
        self, input: Any, mesh: Any, input_layout: Any, desired_layout: Placement | None
    ) -> Any:
        module, role = mesh
        gathers = input_layout is not None and input_layout.is_shard()
        if gathers and desired_layout == Replicate() and isinstance(input, Tensor):
            x = _as_dtensor(input, role.mesh, (input_layout,))
            layers = [layer for layer in module.modules() if _can_run_ahead(layer, x.shape[-1])]
            if (whole := _gather_ahead(x, layers, role, self.use_local_output)) is not None:
                return whole
        return super()._prepare_input_arg(input, role.mesh, input_layout, desired_layout)


def _role(module: nn.Module, mesh: DeviceMesh) -> _Role:
    group_name = names.of_process_group(mesh.get_group())
    # Only the fallback that is slower than torch's style always warns.
    report = fallbacks.reporter(_name_of(module), "torch's parallel style", group_name, [_WASTED])
    return _Role(mesh, group_name, report)


def _name_of(module: nn.Module) -> str:
    """Its path from the model, which `parallelize_module` knows but doesn't tell a style."""
    model = module
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is parallel.parallelize_module.__code__:
            model = frame.f_locals["module"]
    return fallbacks.path_of(module, model)


def _take_over(
    layer: nn.Module, mesh: DeviceMesh, layouts: Layouts, forward: Callable[..., Any]
) -> nn.Module:
    """Embeddings, and layers with a forward pass of their own, stay torch's."""
    if isinstance(layer, nn.Linear):
        hooks = _hooks(layer._forward_pre_hooks)[-1], _hooks(layer._forward_hooks)[-1]
        role = _role(layer, mesh)._replace(layouts=layouts, forward=forward, hooks=hooks)
        setattr(layer, _ROLE, role)
        if type(layer).forward is nn.Linear.forward and "forward" not in vars(layer):
            layer.forward = MethodType(forward, layer)  # type: ignore[method-assign]
    return layer


def _runs_ours(layer: nn.Module) -> bool:
    """Whether our forward pass stands for `nn.Linear`'s alone. That may change at any time."""
    if not hasattr(layer, _ROLE):
        return False
    # torch 2.11's compiler would take the default of a `getattr`.
    forward = layer.forward.__func__ if isinstance(layer.forward, MethodType) else None
    return type(layer).forward is nn.Linear.forward and forward is getattr(layer, _ROLE).forward


def _will_run_ours(layer: nn.Module) -> bool:
    """For the style's pre-hook, which alone runs in every call and so can report each once."""
    if not (ours := _runs_ours(layer)) and hasattr(layer, _ROLE):
        getattr(layer, _ROLE).fall_back(f"it is a {type(layer).__name__} with a forward of its own")
    return ours


def _colwise_forward(layer: nn.Linear, input: Any, **keywords: Any) -> Tensor:
    if not _runs_ours(layer):
        return type(layer).forward(layer, input, **keywords)
    role, weight, bias = getattr(layer, _ROLE), layer.weight, layer.bias  # they may be computed
    if (output := _take_output(input, weight, bias)) is not None:
        return fused.as_columns(output, weight, role.mesh)
    if fused.has_sharded_rows(input, role.mesh) and fused.is_columnwise(weight, bias, role.mesh):
        (output,), _ = fused.gather_and_multiply(input, [(weight, bias)], role.group_name, False)
        return fused.as_columns(output, weight, role.mesh)
    if isinstance(input, DTensor) and not input.placements[0].is_replicate():
        role.fall_back(_UNFIT)
        if role.layouts != (Replicate(),):
            input = input.redistribute(placements=(Replicate(),), async_op=True)
    elif not torch.compiler.is_compiling() and hasattr(layer, _AWAITED):
        role.fall_back(_WASTED)
    return nn.functional.linear(input, weight, bias, **keywords)


def _rowwise_forward(layer: nn.Linear, input: Any, **keywords: Any) -> Tensor:
    if not _runs_ours(layer):
        return type(layer).forward(layer, input, **keywords)
    role, weight, bias = getattr(layer, _ROLE), layer.weight, layer.bias
    (layout,) = role.layouts
    dim = fused.sharded_dim(layout, input.ndim)
    if _hooks(everywhere._global_forward_hooks, layer._forward_hooks)[0] is not role.hooks[1]:
        role.fall_back("a forward hook must see its partial sums")
    elif (dim is not None or layout == Replicate()) and fused.is_rowwise(
        input, weight, bias, role.mesh
    ):
        return fused.multiply_and_reduce(input, weight, bias, role.group_name, dim)
    elif not layout.is_partial():
        role.fall_back(_UNFIT)
    return nn.functional.linear(input, weight, bias, **keywords)


def _can_run_ahead(layer: nn.Module, features: int) -> bool:
    """Whether it is a column layer for a whole input, and its parameters are settled already."""
    role = getattr(layer, _ROLE, None)
    if role is None or role.forward is not _colwise_forward or layer.in_features != features:
        return False
    if role.layouts != (Replicate(),) or not _runs_ours(layer):
        return False
    if len(_hooks(everywhere._global_forward_pre_hooks, layer._forward_pre_hooks)) > 1:
        role.fall_back("a forward pre-hook could change its input or parameters after the gather")
        return False
    return True


def _gather_ahead(x: DTensor, layers: list[Any], role: _Role, local: bool = False) -> Tensor | None:
    """`x` replicated, carrying the outputs of those layers that can be fused with its gather."""
    pairs = []
    for layer in layers if fused.has_sharded_rows(x, role.mesh) else ():
        if "weight" not in layer._parameters or "bias" not in layer._parameters:
            getattr(layer, _ROLE).fall_back("its parameters are computed after the gather")
        elif not fused.is_columnwise(layer.weight, layer.bias, role.mesh):
            getattr(layer, _ROLE).fall_back(_UNFIT)
        else:
            pairs.append((layer.weight, layer.bias))
            if not torch.compiler.is_compiling():
                vars(layer)[_AWAITED] = True
    if not pairs:
        role.fall_back("no column layer can be fused with the gather of its input")
        return None
    outputs, whole = fused.gather_and_multiply(x, pairs, role.group_name, True)
    result: Tensor = whole.to_local() if local else whole
    ready = [(*pair, _state(*pair), y) for pair, y in zip(pairs, outputs, strict=True)]
    setattr(result, _READY, (_state(result), ready))
    return result


def _as_dtensor(x: Tensor, mesh: DeviceMesh, layouts: Any) -> DTensor:
    if isinstance(x, DTensor):
        return x
    result = DTensor.from_local(x, mesh, layouts, run_check=False)
    if hasattr(x, _READY) and getattr(x, _READY)[0] == _state(x):
        setattr(result, _READY, (_state(result), getattr(x, _READY)[1]))
    return result


def _take_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The caller may overwrite it. So it is given out once, or by a compiled graph as a copy."""
    state, ready = getattr(x, _READY, (None, []))
    for i, (its_weight, its_bias, their_state, output) in enumerate(ready):
        if its_weight is weight and its_bias is bias:
            unchanged = state == _state(x) and their_state == _state(weight, bias)
            if torch.compiler.is_compiling():
                return fused.tied(output, x) if unchanged else None
            del ready[i]
            return output if unchanged else None
    return None


def _state(x: Tensor, other: Tensor | None = None) -> list[Any]:
    """What the module could change between the gather and a layer, and so change a result."""
    kind = x.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    state: list[Any] = [torch.is_grad_enabled(), autocast]
    if not torch.compiler.is_compiling():
        # A checkpoint shows by its hooks. It runs the layer twice, and both runs must save alike.
        state.append(torch._C._autograd._top_saved_tensors_default_hooks(True))
        for y in (x,) if other is None else (x, other):
            state += [z.is_inference() or z._version for z in (y, getattr(y, "_local_tensor", y))]
            state += [y.requires_grad, y.retains_grad, _hooks(y._backward_hooks or {})]
    return state


def _hooks(*tables: Any) -> list[Any]:
    hooks = [hook for table in tables for hook in table.values()]
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith(_COUNTERS)]
