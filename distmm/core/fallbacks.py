"""How a layer or an operator that distmm stands in for says that it took its own library's path."""

import warnings
from collections.abc import Callable, Container

import torch

from distmm.comm import names
from distmm.comm.group import Group, communicator
from distmm.core import recording

FallBack = Callable[[str], None]


def note(name: str, reason: str) -> None:
    if recording.OPEN:
        recording.note(recording.Entry(name, fallback=reason))


def reporter(name: str, path: str, group_name: str | None, loud: Container[str] = ()) -> FallBack:
    """A function that takes the reason, for the open records. A compiler calls it as it traces.

    It also warns, once for each reason, if the group is strict or the reason is among `loud`.
    """
    warned = set()

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def fall_back(reason: str) -> None:
        note(name, reason)
        if reason not in warned and (reason in loud or _is_strict(group_name)):
            warned.add(reason)
            warnings.warn(f"{name} falls back to {path}: {reason}", RuntimeWarning, stacklevel=2)

    return fall_back  # type: ignore[no-any-return]


def path_of(layer: torch.nn.Module, model: torch.nn.Module) -> str:
    paths = model.named_modules(prefix=type(model).__name__)
    return next((path for path, found in paths if found is layer), type(layer).__name__)


def _is_strict(group_name: str | None) -> bool:
    group = group_name and names.resolve(group_name)
    return isinstance(group, Group) and communicator(group).settings.strict
