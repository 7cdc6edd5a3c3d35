"""Compilation with NVRTC, which needs no GPU, nvcc or host compiler."""

from collections.abc import Callable
from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from distmm.errors import DistmmError
from distmm.jit.build import Compiled, include_directory

OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=--verbose")


@cache
def missing() -> str | None:
    """Why NVRTC can't be used, if it can't."""
    try:
        version()
    except (RuntimeError, OSError) as error:
        reason = str(error).splitlines()[0]
        return f"NVRTC didn't load ({reason}); install distmm's cu12 or cu13 extra"
    return None


def version() -> tuple[int, int]:
    major, minor = _check(nvrtc.nvrtcVersion())
    return major, minor


def architectures() -> list[int]:
    return list(_check(nvrtc.nvrtcGetSupportedArchs())[0])


def compile_source(name: str, source: str, arch: str) -> Compiled:
    options = [*OPTIONS, f"--gpu-architecture={arch}", f"--include-path={include_directory()}"]
    (program,) = _check(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))

    def fetch(get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        buffer = bytes(_check(get_size(program))[0])
        _check(get(program, buffer))
        return buffer

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise DistmmError(f"NVRTC could not compile {name} for {arch}:\n{log}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode()
        return Compiled(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _check(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise DistmmError(f"NVRTC failed: {result[0].name}")
    return result[1:]
