"""Puts our entries into transformers' registries, and takes them out again."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from distmm.transformers import experts, styles

_OLDEST = "5.27"

# Each registry's module and name, and what makes our entry from the one that is there.
_REGISTRIES: tuple[tuple[str, str, Callable[[Any], Any]], ...] = (
    ("distributed.tensor_parallel", "ALL_PARALLEL_STYLES", styles.in_place_of),
    ("integrations.moe", "ALL_EXPERTS_FUNCTIONS", experts.in_place_of),
    ("integrations.finegrained_fp8", "ALL_FP8_EXPERTS_FUNCTIONS", experts.in_place_of),
)


class _Swap(NamedTuple):
    registry: Any
    key: str
    theirs: Any
    ours: Any


_swaps: list[_Swap] = []


def enable() -> None:
    """From now on, `from_pretrained` gives models whose row-parallel layers run through distmm.

    Every rank must call it. A second call changes nothing.
    """
    if _swaps:
        return
    _check_version()
    _swaps.extend(
        [
            _Swap(registry, key, theirs, make(theirs))
            for module, name, make in _REGISTRIES
            for registry in [_registry(module, name)]
            for key, theirs in registry.items()
        ]
    )
    for swap in _swaps:
        swap.registry.register(swap.key, swap.ours)


def disable() -> None:
    """Undo `enable` for the models that are loaded from now on."""
    for swap in _swaps:
        if swap.registry.get(swap.key) is swap.ours:  # else the program has since put in its own
            swap.registry.register(swap.key, swap.theirs)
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
    """A new instance, which has the entries that `register` sets and no instance's overrides."""
    try:
        return type(getattr(importlib.import_module(f"transformers.{module}"), name))()
    except (ImportError, AttributeError) as error:
        raise _unusable(f"this one has no transformers.{module}.{name}") from error


def _unusable(reason: str) -> ImportError:
    return ImportError(
        f"distmm.transformers needs the registries of transformers {_OLDEST} or later, but "
        f'{reason}; run pip install "transformers>={_OLDEST}"'
    )
