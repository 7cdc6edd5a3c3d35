"""The disk cache of compiled kernels, which many processes may fill at once.

An entry is a zip file, whose checksums catch corruption. It appears by a rename, so it is whole or
absent. The cache is disposable: whatever goes wrong with it costs a compile and nothing else.
"""

import hashlib
import os
import tempfile
import zipfile
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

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
    source = build.source()
    key = repr((source, arch, nvrtc.OPTIONS, nvrtc.version(), _headers_digest()))
    path = directory() / f"{build.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip"
    if found := _read(path):
        return found
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # read-only, no locks, or a stuck holder
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), _LOCK_SECONDS, mode=0o600))
        if found := _read(path):
            return found
        result = nvrtc.compile_source(build.name, source, arch)
        with suppress(OSError):
            _write(path, result)
        return result


@cache
def _headers_digest() -> str:
    digest = hashlib.sha256()
    root = include_directory()
    for header in sorted(root.rglob("*.cuh")):
        digest.update(repr((str(header.relative_to(root)), header.read_bytes())).encode())
    return digest.hexdigest()


def _read(path: Path) -> Compiled | None:
    # Damage to a zip file's headers comes out as many kinds of exception.
    with suppress(Exception), zipfile.ZipFile(path) as entry:
        return Compiled(entry.read("cubin"), entry.read("ptx").decode(), entry.read("log").decode())
    return None


def _write(path: Path, result: Compiled) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as entry:
            entry.writestr("cubin", result.cubin)
            entry.writestr("ptx", result.ptx)
            entry.writestr("log", result.log)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
