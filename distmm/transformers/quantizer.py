"""Our entry for the loader of FP8 checkpoints, which alone sees the layers that have no style."""

from typing import Any

import torch
from torch import nn

from distmm.transformers import fp8, layouts, scales


def in_place_of(theirs: Any) -> Any:
    return type(theirs.__name__, (_Quantizer, theirs), {})


class _Quantizer:
    quantization_config: Any
    pre_quantized: bool
    _stays_on_cpu = False

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """With no GPU transformers dequantises, since it has no kernels there. distmm has."""
        config = self.quantization_config
        self._stays_on_cpu = (
            self.pre_quantized
            and not (config.dequantize or torch.cuda.is_available() or torch.xpu.is_available())
            and scales.is_our_scheme(config.weight_block_size, config.activation_scheme)
            and config.expert_dtype == "fp8"
        )
        if not self._stays_on_cpu:
            super().validate_environment(*args, **kwargs)  # type: ignore[misc]

    def _process_model_before_weight_loading(self, model: nn.Module, **kwargs: Any) -> None:
        if self._stays_on_cpu and any(_needs_their_kernels(*x) for x in model.named_modules()):
            super().validate_environment()  # type: ignore[misc]
        super()._process_model_before_weight_loading(model, **kwargs)  # type: ignore[misc]
        for layer in filter(fp8.is_linear, model.modules()):
            fp8.take_over(layer, None)


def _needs_their_kernels(path: str, layer: nn.Module) -> bool:
    """Of a layer that has yet to be replaced with its FP8 form."""
    if path.endswith(".experts"):
        return bool(
            layouts.forward_obstacle(layer)
            or layouts.obstacle(layer)
            or layouts.block_obstacle(layer)
        )
    return isinstance(layer, nn.Linear) and "GroupedLinear" in type(layer).__name__
