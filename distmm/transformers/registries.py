"""Puts our entries into transformers' registries, and takes them out again."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from distmm.transformers import expert_parallel, experts, quantizer, styles

_OLDEST = "5.27"

# Each registry's module and name, and what makes our entry from the one that is there.
_REGISTRIES: tuple[tuple[str, str, Callable[[Any], Any]], ...] = (
    ("distributed.tensor_parallel", "ALL_PARALLEL_STYLES", styles.in_place_of),
    ("distributed.expert_parallel", "EPImplementationInterface", expert_parallel.in_place_of),
    ("integrations.moe", "ALL_EXPERTS_FUNCTIONS", experts.in_place_of),
    ("integrations.finegrained_fp8", "ALL_FP8_EXPERTS_FUNCTIONS", experts.in_place_of),
)
_QUANTIZERS = "quantizers.auto", "AUTO_QUANTIZER_MAPPING"


class _Swap(NamedTuple):
    registry: Any
    key: str
    theirs: Any
    ours: Any

    def put(self, entry: Any) -> None:
        if isinstance(self.registry, dict):
            self.registry[self.key] = entry
        else:
            self.registry.register(self.key, entry)


_swaps: list[_Swap] = []


def enable() -> None:
    """Run the row-parallel layers, experts and FP8 layers of models loaded from now on in distmm.

    Every rank must call it. A second call changes nothing.
    """
    if _swaps:
        return
    _check_version()
    loaders = _registry(*_QUANTIZERS)
    _swaps.extend(
        [
            _Swap(registry, key, theirs, make(theirs))
            for module, name, make in _REGISTRIES
            for registry in [_registry(module, name)]
            for key, theirs in registry.items()
        ]
    )
    _swaps.append(_Swap(loaders, "fp8", loaders["fp8"], quantizer.in_place_of(loaders["fp8"])))
    for swap in _swaps:
        swap.put(swap.ours)


def disable() -> None:
    """Undo `enable` for the models that are loaded from now on, and for one device's experts."""
    for swap in _swaps:
        if swap.registry.get(swap.key) is swap.ours:  # else the program has since put in its own
            swap.put(swap.theirs)
    _swaps.clear()


def _check_version() -> None:
    try:
        import transformers
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise _unusable("it isn't installed") from None
    from packaging.version import Version  # which transformers brings

    if Version(transformers.__version__).release < Version(_OLDEST).release:
        raise _unusable(f"this is {transformers.__version__}")


def _registry(module: str, name: str) -> Any:
    """A dict, or a new instance, with the entries that `register` sets and no one's overrides."""
    try:
        found = getattr(importlib.import_module(f"transformers.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise _unusable(f"this one has no transformers.{module}.{name}") from error
    if isinstance(found, dict):
        return found
    return found() if isinstance(found, type) else type(found)()


def _unusable(reason: str) -> ImportError:
    return ImportError(
        f"distmm.transformers needs the registries of transformers {_OLDEST} or later, but "
        f'{reason}; run pip install "transformers>={_OLDEST}"'
    )
