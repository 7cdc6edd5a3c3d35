"""The disk cache of compiled kernels, which many processes may fill at once.

An entry is a zip file, whose checksums catch corruption. It appears by a rename, so it is whole or
absent. The cache is disposable: whatever goes wrong with it costs a compile and nothing else.
"""

import hashlib
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from filelock import FileLock

from distmm.jit import nvrtc
from distmm.jit.build import Build, Compiled, include_directory

# A process that holds an entry's lock for longer is taken to be stuck.
_LOCK_SECONDS = 60


def directory() -> Path:
    if chosen := os.environ.get("DISTMM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "distmm"


def compiled(build: Build, arch: str) -> Compiled:
    """The build's machine code, from the cache or else from NVRTC."""
    source, headers = build.source(), digest_of(include_directory(), "*.cuh")
    key = repr((source, arch, nvrtc.OPTIONS, nvrtc.version(), headers))
    path = directory() / f"{build.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip"
    if found := _read(path):
        return found
    with locked(path, _LOCK_SECONDS):
        if found := _read(path):
            return found
        result = nvrtc.compile_source(build.name, source, arch)
        with suppress(OSError), publishing(path) as file, zipfile.ZipFile(file, "w") as entry:
            for name, content in vars(result).items():
                entry.writestr(name, content)
        return result


def compile_all(builds: Iterable[Build], arch: str, most_threads: int = 256) -> Iterator[Compiled]:
    with ThreadPoolExecutor(min(most_threads, len(os.sched_getaffinity(0)))) as pool:
        yield from pool.map(lambda build: compiled(build, arch), builds)


@contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # read-only, no locks, or a stuck holder
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), seconds, mode=0o600))
        yield


@contextmanager
def publishing(path: Path) -> Iterator[IO[bytes]]:
    """A private file, which takes that path once it is whole."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


@cache
def digest_of(root: Path, pattern: str) -> str:
    files = [(str(x.relative_to(root)), x.read_bytes()) for x in sorted(root.rglob(pattern))]
    return hashlib.sha256(repr(files).encode()).hexdigest()


def _read(path: Path) -> Compiled | None:
    # Damage to a zip file's headers comes out as many kinds of exception.
    with suppress(Exception), zipfile.ZipFile(path) as entry:
        return Compiled(entry.read("cubin"), entry.read("ptx").decode(), entry.read("log").decode())
    return None
