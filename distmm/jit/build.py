"""A kernel build described as data, and the stub that instantiates it."""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar


class Struct(ctypes.Structure):
    """Mirrors the C++ struct of its name, or `cpp`. Each stub asserts that the layouts agree.

    Fields whose names start with an underscore are padding.
    """

    cpp: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.cpp = vars(cls).get("cpp", cls.__name__)


def fields(*declarations: tuple[str, Any]) -> list[tuple[str, Any]]:
    """For `_fields_`. As in C++, one declaration may have several names."""
    return [(name, kind) for names, kind in declarations for name in names.split()]


@dataclass(frozen=True)
class Build:
    """One `__global__` function that passes its parameters to the device function `entry`."""

    name: str
    includes: tuple[str, ...]
    entry: str
    parameters: tuple[type[Struct], ...]
    # C++ constant expressions, which may use names from the prelude.
    threads: str
    shared_bytes: str = "0"
    cluster: int = 1
    early: bool = False  # whether it may start before the last launch has ended; see ptx/launch.cuh
    prelude: str = ""
    defines: tuple[str, ...] = ()  # macros that the headers see
    inlined: str = ""  # the text of headers from outside the tree
    label: str = field(default="", compare=False)  # names the files of `distmm compile --out`
    slow: bool = field(default=False, compare=False)  # to compile, so `prepare` begins with it

    def source(self) -> str:
        names = [f"p{i}" for i in range(len(self.parameters))]
        parameters = ",\n".join(
            f"    const __grid_constant__ {struct.cpp} {name}"
            for struct, name in zip(self.parameters, names, strict=True)
        )
        cluster = f"__cluster_dims__({self.cluster}, 1, 1) " if self.cluster > 1 else ""
        lines = [
            *(f"#define {macro}" for macro in self.defines),
            *(f'#include "{header}"' for header in self.includes),
            *([self.inlined, f'#line 1 "{self.name}.cu"'] if self.inlined else []),
            "using namespace distmm;",
            self.prelude,
            layout_checks(*self.parameters),
            'extern "C" {',
            f"__device__ int distmm_threads = {self.threads};",
            f"__device__ int distmm_shared_bytes = {self.shared_bytes};",
            f"__global__ void {cluster}__launch_bounds__({self.threads}, 1) {self.name}(",
            f"{parameters}) {{\n  {self.entry}({', '.join(names)});\n}}\n}}",
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str

    @property
    def threads(self) -> int:
        return self.constant("distmm_threads")

    @property
    def shared_bytes(self) -> int:
        return self.constant("distmm_shared_bytes")

    def constant(self, name: str) -> int:
        """Read from the PTX, since reading it from the GPU would wait for the GPU."""
        (value,) = re.findall(rf"\.global [^;]* {name}(?: = (\d+))?;", self.ptx)
        return int(value or 0)


def include_directory() -> Path:
    """csrc/: inside the package when installed from a wheel, else beside it."""
    package = Path(__file__).resolve().parent.parent
    inside = package / "csrc"
    return inside if inside.is_dir() else package.parent / "csrc"


def layout_checks(*structs: type[Struct]) -> str:
    """C++ that compiles only if these mirrors, and those inside them, are right."""
    return "\n".join(dict.fromkeys(line for struct in structs for line in _layout_checks(struct)))


def _layout_checks(struct: type[Struct]) -> Iterator[str]:
    yield f"static_assert(sizeof({struct.cpp}) == {ctypes.sizeof(struct)});"
    for name, kind, *_ in struct._fields_:
        if name.startswith("_"):
            continue
        offset = getattr(struct, name).offset
        yield f"static_assert(__INTADDR__(&(({struct.cpp}*)0)->{name}) == {offset});"
        element: Any = kind._type_ if issubclass(kind, ctypes.Array) else kind
        if issubclass(element, Struct):
            yield from _layout_checks(element)
