"""A style for a whole gated MLP, whose activation then runs within the first matmul."""

import copy
from itertools import permutations
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, parallel
from torch.nn.modules import module as everywhere

from distmm.kernels.call import GATED
from distmm.kernels.fallback.activations import FUNCTIONS
from distmm.nn import fused, styles

_PARTS = "_distmm_gated"
_WANTED = "down(activation(gate(x)) * up(x)), with three nn.Linear layers and SiLU or GELU"
_PLAIN = (int, float, str, NoneType, FunctionType, BuiltinFunctionType)


class _Parts(NamedTuple):
    gate: str  # the layers' names
    up: str
    down: str
    activation: str
    forward: Any  # of the module's class, when it was examined
    settings: Any = ()  # what `_settings` found then
    role: Any = None


class GatedMLPParallel(parallel.ParallelStyle):
    """Shards a module that is `down(activation(gate(x)) * up(x))`, and runs it in two launches.

    It finds the layers and the activation by itself, whatever their names. The parameters are
    sharded as by `ColwiseParallel` for `gate` and `up`, and by `RowwiseParallel` for `down`.

    Args:
        input_layouts: That of a plain tensor as input. The default is `Replicate()`.
        output_layouts: That of the output. The default is `Replicate()`.
        use_local_output: Whether to return a plain tensor, and not a DTensor.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__()
        self.input_layouts = (input_layouts or Replicate(),)
        self.output_layouts = (output_layouts or Replicate(),)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        role = styles._role(module, device_mesh)._replace(layouts=self.input_layouts)
        parts = _examine(module)
        if parts is None:
            raise ValueError(
                f"GatedMLPParallel needs {styles._name_of(module)} to compute {_WANTED}"
            )
        columns = styles.ColwiseParallel(use_local_output=False)
        rows = styles.RowwiseParallel(
            output_layouts=self.output_layouts[0], use_local_output=self.use_local_output
        )
        plan = {parts.gate: columns, parts.up: columns, parts.down: rows}
        parallel.parallelize_module(module, device_mesh, plan, src_data_rank=self.src_data_rank)
        setattr(module, _PARTS, parts._replace(settings=_settings(module, parts), role=role))
        module.forward = MethodType(_forward, module)
        return module


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    parts = getattr(module, _PARTS)
    role, name = parts.role, "" if args else next(iter(kwargs))
    x = styles._as_dtensor(args[0] if args else kwargs[name], role.mesh, role.layouts)
    reason = _why_not_fused(module, parts, len(args) + len(kwargs))
    if reason is None:
        pairs = [(layer.weight, layer.bias) for layer in (getattr(module, x) for x in parts[:2])]
        fits = fused.has_sharded_rows(x, role.mesh) or fused.has_whole_rows(x, role.mesh)
        if fits and all(fused.is_columnwise(*pair, role.mesh) for pair in pairs):
            hidden = fused.gated_product(x, pairs, parts.activation, role.group_name)
            return getattr(module, parts.down)(hidden)
    role.fall_back(reason or styles._UNFIT)
    whole = x.redistribute(placements=(Replicate(),))
    if args:
        return type(module).forward(module, whole, *args[1:], **kwargs)
    return type(module).forward(module, **(kwargs | {name: whole}))


def _why_not_fused(module: nn.Module, parts: _Parts, arguments: int) -> str | None:
    if type(module).forward is not parts.forward or arguments > 1:
        return "its forward pass is not the one that was examined"
    for name, kind, settings in parts.settings:
        child = module.get_submodule(name)
        replaced = name and type(child) is not kind
        if replaced or any(getattr(child, key, None) != value for key, value in settings):
            return "its activation or a setting has changed since it was examined"
    if not all(styles._runs_ours(getattr(module, name)) for name in parts[:2]):
        return "its gate or up has a forward of its own"
    hooks = styles._hooks(
        everywhere._global_forward_pre_hooks,
        everywhere._global_forward_hooks,
        everywhere._global_backward_pre_hooks,
        everywhere._global_backward_hooks,
    )
    for name, child in module.named_children():
        if name != parts.down:
            tables = child._forward_pre_hooks, child._forward_hooks
            hooks += styles._hooks(*tables, child._backward_pre_hooks, child._backward_hooks)
    # The style gave each of the two layers two.
    return "a hook must see the values before its activation" if len(hooks) > 4 else None


def _settings(module: nn.Module, parts: _Parts) -> list[tuple[str, type, list[Any]]]:
    """The name, the class and the plain attributes of the module, and of all but its layers."""
    found = []
    for name, child in module.named_modules():
        if name.partition(".")[0] not in parts[:3]:
            public = [x for x in vars(child).items() if x[0][0] != "_" and x[0] != "training"]
            found.append((name, type(child), [x for x in public if isinstance(x[1], _PLAIN)]))
    return found


class _StandIn(nn.Module):
    """Notes what it is given, and returns values of its own."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x)
        return self.output.clone()


def _examine(module: nn.Module) -> _Parts | None:
    """Runs its forward pass with stand-ins for its layers, and sees what reaches them."""
    layers = [name for name, child in module.named_children() if isinstance(child, nn.Linear)]
    owned = {id(x) for name in layers for x in getattr(module, name).parameters()}
    if len(layers) != 3 or "forward" in vars(module) or {*map(id, module.parameters())} != owned:
        return None
    # The range shows a clamp.
    generator, options = torch.Generator().manual_seed(0), {"dtype": torch.float64, "device": "cpu"}
    x, *outputs = torch.randn(4, 1, 64, 64, generator=generator, **options) ** 5  # type: ignore[call-overload]
    stand_ins = dict(zip(layers, map(_StandIn, outputs), strict=True))
    probe = copy.copy(module)
    children = dict(module.named_children()).items()
    probe._modules = {name: stand_ins.get(name) or copy.deepcopy(child) for name, child in children}
    try:
        with torch.random.fork_rng(devices=[]):
            result = type(module).forward(probe.train(), x)
    except (AttributeError, RuntimeError, TypeError):  # it does more with its layers or its input
        return None
    if not isinstance(result, Tensor) or any(len(y.inputs) != 1 for y in stand_ins.values()):
        return None
    for names in permutations(layers):
        gate, up, down = map(stand_ins.__getitem__, names)
        if gate.inputs[0].equal(x) and up.inputs[0].equal(x) and result.equal(down.output):
            for activation, function in GATED.items():
                hidden, found = FUNCTIONS[function](gate.output) * up.output, down.inputs[0]
                if found.shape == hidden.shape and found.double().allclose(hidden, 1e-6, 1e-6):
                    return _Parts(names[0], names[1], names[2], activation, type(module).forward)
    return None
