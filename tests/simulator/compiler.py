"""Builds the simulator's runtime, and kernels against it, with g++."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from distmm.jit.build import Build, include_directory
from distmm.kernels.arch.sm90 import HOPPER
from distmm.kernels.architecture import Architecture

HERE = Path(__file__).parent

_COMMON = ("g++", "-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing")
# A fortified _longjmp refuses to change stacks.
_RUNTIME = ("-O3", "-march=native", "-fvisibility=hidden", "-fno-exceptions", "-U_FORTIFY_SOURCE")
# The sanitizers make g++ report each memory access. The runtime takes the reports in place of
# their libraries, which -nostdlib leaves out.
_KERNEL = (
    *("-Og", "-g1", "-fsanitize=thread,alignment", "-fno-sanitize-recover=alignment"),
    *("--param=tsan-instrument-func-entry-exit=0", "-nostdlib", "-fno-exceptions"),
)
_NVRTC_OFFSETOF = re.compile(r"__INTADDR__\(&\(\((.+?)\*\)0\)->(\w+)\)")


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stands in for `distmm.jit.launch.Function`."""

    build: Build
    entry: ctypes.c_void_p
    threads: int
    shared_bytes: int

    @property
    def handle(self) -> "Kernel":
        return self


@dataclass(frozen=True)
class Compiler:
    directory: Path
    runtime: ctypes.CDLL
    headers: Path = field(default_factory=include_directory)
    arch: int = 900
    architecture: Architecture = HOPPER  # whose mainloop the workloads take
    _kernels: dict[tuple[Build, Path, int], Kernel] = field(default_factory=dict)

    @classmethod
    def create(cls, directory: Path) -> "Compiler":
        source = "".join(f'#include "{path}"\n' for path in sorted(HERE.glob("runtime/*.cpp")))
        return cls(directory, _compile(directory, source, *_RUNTIME))

    def kernel(self, build: Build) -> Kernel:
        key = (build, self.headers, self.arch)
        if key not in self._kernels:
            arguments = ", ".join(
                f"*static_cast<const {struct.cpp}*>(p[{i}])"
                for i, struct in enumerate(build.parameters)
            )
            entry = f'extern "C" void entry(const void* const* p) {{ {build.entry}({arguments}); }}'
            library = _compile(
                self.directory,
                _NVRTC_OFFSETOF.sub(r"__builtin_offsetof(\1, \2)", f"{build.source()}\n{entry}"),
                *_KERNEL,
                *(f"-D__CUDA_ARCH__={self.arch}", f"-I{HERE}", f"-I{self.headers}"),
                *(self.runtime._name, "-lgcc", "-lm", "-lc", "-Wl,--no-undefined"),
            )
            self._kernels[key] = Kernel(
                build,
                ctypes.cast(library.entry, ctypes.c_void_p),
                ctypes.c_int.in_dll(library, "distmm_threads").value,
                ctypes.c_int.in_dll(library, "distmm_shared_bytes").value,
            )
        return self._kernels[key]

    def patched(self, header: str, pattern: str, replacement: str) -> "Compiler":
        """Compiles against a copy of csrc/ with the one match of `pattern` replaced."""
        copy = Path(tempfile.mkdtemp(dir=self.directory)) / "csrc"
        shutil.copytree(self.headers, copy)
        text, count = re.subn(pattern, replacement, (copy / header).read_text())
        if count != 1:
            raise LookupError(f"{header} has {count} matches of {pattern!r}, not one")
        (copy / header).write_text(text)
        return replace(self, headers=copy)


def with_source_lines(report: str) -> str:
    """Replace each `{library+offset}` with the calls that lead there, innermost first."""
    for place, library, offset in set(re.findall(r"(\{([^{}]+)\+(0x\w+)\})", report)):
        command = ["addr2line", "--inlines", "-e", library, offset]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        calls = re.findall(r"(\w+/\w+\.c\w+:\d+)", lines)
        report = report.replace(place, " < ".join(c for c in calls if not c.startswith("ptx/")))
    return report


def _compile(directory: Path, source: str, *options: str) -> ctypes.CDLL:
    path = Path(tempfile.mkdtemp(dir=directory)) / "source.cpp"
    path.write_text(source)
    library = path.with_suffix(".so")
    result = subprocess.run(
        [*_COMMON, "-o", library, path, *options], capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"g++ could not compile {path}:\n{result.stderr}")
    return ctypes.CDLL(str(library))
