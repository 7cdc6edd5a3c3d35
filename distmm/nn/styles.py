"""torch's styles, which still shard the parameters and take every layout that isn't fused."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, parallel

from distmm.comm import names
from distmm.nn import fused

Tensor = torch.Tensor
Layouts = tuple[Placement, ...]

# Attributes of a layer that we took over, and of an input that `PrepareModuleInput` gathered.
_COLUMNS, _ROWS, _OUTPUTS = "_distmm_columns", "_distmm_rows", "_distmm_outputs"


class ColwiseParallel(parallel.ColwiseParallel):
    """As torch's, but an input that is sharded by rows is gathered within the matmul."""

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Layouts, desired: Layouts, mod: nn.Module, inputs: Any, mesh: DeviceMesh
    ) -> Any:
        if hasattr(mod, _COLUMNS):
            return inputs[0]
        return parallel.ColwiseParallel._prepare_input_fn(input_layouts, desired, mod, inputs, mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module = super()._apply(module, device_mesh)
        return _take_over(module, device_mesh, _COLUMNS, self.input_layouts, _colwise_forward)


class RowwiseParallel(parallel.RowwiseParallel):
    """As torch's, but the reduce-scatter or the all-reduce happens within the matmul."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module = super()._apply(module, device_mesh)
        return _take_over(module, device_mesh, _ROWS, self.output_layouts, _rowwise_forward)


class PrepareModuleInput(parallel.PrepareModuleInput):
    """As torch's, but a gather of rows is left to one fused call for the module's column layers.

    The module still gets the whole input. Each such layer that is given it finds its output ready.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        # A style may be applied to many modules, and torch's hook doesn't pass the module on.
        return _Preparer(self, module, device_mesh).attach()


class _Preparer(parallel.PrepareModuleInput):
    def __init__(self, style: PrepareModuleInput, module: nn.Module, mesh: DeviceMesh) -> None:
        vars(self).update(vars(style))
        self._module, self._mesh = module, mesh
        self._group_name = names.of_process_group(mesh.get_group())

    def attach(self) -> nn.Module:
        return self._apply(self._module, self._mesh)

    def _prepare_input_arg(
        self,
        input: Any,
        mesh: DeviceMesh,
        input_layout: Placement | None,
        desired_layout: Placement | None,
    ) -> Any:
        gathers = input_layout is not None and input_layout.is_shard()
        if gathers and desired_layout == Replicate() and isinstance(input, Tensor):
            input = _as_dtensor(input, mesh, (input_layout,))
            if fused.has_sharded_rows(input, mesh) and (layers := self._layers(input.shape[-1])):
                outputs, whole = fused.gather_and_multiply(input, layers, self._group_name, True)
                assert whole is not None
                result = whole.to_local() if self.use_local_output else whole
                ready = [(layer.weight, y) for layer, y in zip(layers, outputs, strict=True)]
                setattr(result, _OUTPUTS, (_conditions(result), ready))
                return result
        return super()._prepare_input_arg(input, mesh, input_layout, desired_layout)

    def _layers(self, features: int) -> list[nn.Linear]:
        return [
            layer
            for layer in self._module.modules()
            if isinstance(layer, nn.Linear)
            and hasattr(layer, _COLUMNS)
            and layer.in_features == features
            and getattr(layer, _COLUMNS)[1] == (Replicate(),)
            and fused.is_columnwise(layer, self._mesh)
        ]


def _take_over(
    module: nn.Module, mesh: DeviceMesh, role: str, layouts: Layouts, forward: Callable[..., Any]
) -> nn.Module:
    """Embeddings, and layers with a forward pass of their own, stay torch's."""
    if type(module).forward is nn.Linear.forward and "forward" not in vars(module):
        setattr(module, role, (mesh, layouts, names.of_process_group(mesh.get_group())))
        module.forward = MethodType(forward, module)
    return module


def _colwise_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    mesh, layouts, group_name = getattr(layer, _COLUMNS)
    if (output := _take_output(layer, input)) is not None:
        return fused.as_columns(output, layer, mesh)
    x = _as_dtensor(input, mesh, layouts)
    if fused.has_sharded_rows(x, mesh) and fused.is_columnwise(layer, mesh):
        (output,), _ = fused.gather_and_multiply(x, [layer], group_name, False)
        return fused.as_columns(output, layer, mesh)
    x = parallel.ColwiseParallel._prepare_input_fn(layouts, (Replicate(),), layer, (x,), mesh)
    return nn.Linear.forward(layer, x)


def _rowwise_forward(layer: nn.Linear, input: DTensor) -> Tensor:
    mesh, (layout,), group_name = getattr(layer, _ROWS)
    dim = fused.sharded_dim(layout, input.ndim)
    if (dim is not None or layout == Replicate()) and fused.is_rowwise(layer, input, mesh):
        return fused.multiply_and_reduce(input, layer, group_name, dim)
    return nn.Linear.forward(layer, input)


def _as_dtensor(x: Tensor, mesh: DeviceMesh, layouts: Any) -> DTensor:
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, layouts, run_check=False)


def _take_output(layer: nn.Linear, x: Tensor) -> Tensor | None:
    """It is given out once, since the caller may overwrite it."""
    if not hasattr(x, _OUTPUTS):
        return None
    conditions, ready = getattr(x, _OUTPUTS)
    for i, (weight, _) in enumerate(ready):
        if weight is layer.weight and conditions == _conditions(x):
            output: Tensor = ready.pop(i)[1]
            return fused.tied(output, x) if torch.compiler.is_compiling() else output
    return None


def _conditions(x: Tensor) -> tuple[Any, ...]:
    """What the module could change between the gather and a layer, and so change the output.

    A checkpoint shows by its hooks. It runs the layer twice, and both runs must save alike.
    """
    kind = x.device.type
    unversioned = torch.compiler.is_compiling() or x.is_inference()
    return (
        None if unversioned else x._version,
        None if unversioned else torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
    )
