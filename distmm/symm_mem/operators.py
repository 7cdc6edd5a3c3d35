"""Puts our functions behind `torch.ops.symm_mem.fused_*`, in place of torch's kernels."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from distmm.core import fallbacks
from distmm.symm_mem import scaled, unscaled
from distmm.symm_mem.conventions import group_of

_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    unscaled.fused_all_gather_matmul,
    unscaled.fused_matmul_reduce_scatter,
    scaled.fused_all_gather_scaled_matmul,
    scaled.fused_scaled_matmul_reduce_scatter,
)
# Each device, and which kernel of torch's takes what we can't. torch has none for CPUs, but that
# for the meta device is a collective and a matmul, which run anywhere.
_THEIRS = {"CUDA": "CUDA", "CPU": "Meta"}

_library: torch.library.Library | None = None


def install() -> None:
    """Make `torch.ops.symm_mem.fused_*` run distmm, in this process. Every rank must call it.

    It also holds for graphs that are compiled already. A second call changes nothing.
    """
    global _library
    if _library is not None:
        return
    # This import defines the operators.
    from torch.distributed._symmetric_memory import _maybe_convert_scalar_types_to_dtypes

    library = torch.library.Library("symm_mem", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for function in _FUNCTIONS:
            name = function.__name__
            for device, key in _THEIRS.items():
                theirs = torch.library.get_kernel(f"symm_mem::{name}", key)
                ours = _kernel(function, theirs, _maybe_convert_scalar_types_to_dtypes)
                library.impl(name, ours, device, with_keyset=True, allow_override=True)
    _library = library


def uninstall() -> None:
    """Give the operators torch's kernels again. Without an `install`, it changes nothing."""
    global _library
    if _library is not None:
        _library._destroy()
        _library = None


def _kernel(function: Callable[..., Any], theirs: Any, as_dtypes: Any) -> Callable[..., Any]:
    parameters = list(inspect.signature(function).parameters)
    name = f"symm_mem.{function.__name__}"

    @functools.cache
    def reporter(group: str) -> fallbacks.FallBack:
        return fallbacks.reporter(name, "torch's kernel", group)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        if "out_dtypes" in given:  # the dispatcher passes a list of dtypes as numbers
            given["out_dtypes"] = as_dtypes(given["out_dtypes"])
        try:
            # A kernel runs below autograd and autocast, and torch's have no rule for either.
            with torch.no_grad(), torch._C._DisableAutocast():
                return function(**given)
        except scaled.UnsupportedError as error:
            reporter(group_of(given["group_name"]).name)(str(error))
        return theirs.call_boxed(keys, *args, **kwargs)

    return kernel
