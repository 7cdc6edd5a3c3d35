"""Our entries for the functions that run a layer of experts. They report, and run transformers'."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from distmm.transformers import reports


def in_place_of(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def forward(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
        reports.of_class(type(experts).__name__, "distmm doesn't take transformers' experts")
        return theirs(experts, *args, **kwargs)

    return forward
