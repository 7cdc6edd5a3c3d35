"""Keeps a mainloop that has never run on hardware out of use until it passes a check on this GPU.

The check runs in a child process, since a kernel that faults or hangs takes its context with it.
"""

import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import torch

from distmm.comm.group import communicator
from distmm.jit import cache, driver, nvrtc
from distmm.jit.build import include_directory
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import MatmulCall

# For the whole child, most of which goes to importing torch and compiling.
CHILD_SECONDS = 300.0
# The child's exit status when the kernel is at fault. Its last line says how.
KERNEL_FAILED = 3


class Outcome(NamedTuple):
    failure: str | None
    lasting: bool  # false if the check itself couldn't run, which says nothing of the kernel


class GatedArchitecture(Architecture):
    """Declines every call where its check fails. A subclass must be importable by its name."""

    # A launch of the check that takes longer has hung.
    launch_seconds = 20

    def __init__(self) -> None:
        self._reasons: dict[int, str | None] = {}  # by GPU
        self._lock = threading.Lock()
        self._reported = False

    def declines(self, call: MatmulCall) -> str | None:
        if reason := super().declines(call):
            return reason
        group = getattr(call, "group", None)
        if group is not None and (failure := communicator(group).failed_check):
            return failure
        reason = self._reason(call.device.index)
        if reason and not self._reported:
            self._reported = True
            warnings.warn(f"distmm falls back to cuBLAS: {reason}", RuntimeWarning, stacklevel=2)
        return reason

    def self_check(self, device: torch.device) -> str | None:
        """Why it can't be used there, if so. For `init`, which does the reporting."""
        reason = self._reason(device.index)
        self._reported |= reason is not None
        return reason

    def _reason(self, index: int) -> str | None:
        with self._lock:
            if index not in self._reasons:
                gpu = driver.gpu(index)
                failure = _remembered_or_checked(self, gpu)
                self._reasons[index] = failure and (
                    f"the {self.name} kernel didn't pass its self-check on {gpu.model}: {failure}. "
                    "Please report this to distmm's maintainers, with the output of `distmm info` "
                    f"and of `{shlex.join(_command(self, index))}`, which checks again"
                )
            return self._reasons[index]


def remember(architecture: GatedArchitecture, gpu: driver.Gpu, failure: str | None) -> None:
    """Without a record, each process checks afresh."""
    with suppress(OSError), cache.publishing(_record(architecture, gpu)) as file:
        file.write(json.dumps({"failure": failure}).encode())


def _remembered_or_checked(architecture: GatedArchitecture, gpu: driver.Gpu) -> str | None:
    path = _record(architecture, gpu)
    with cache.locked(path, CHILD_SECONDS):
        if found := _recall(path):
            return found.failure
        outcome = _run_child(architecture, gpu.index)
        if outcome.lasting:
            remember(architecture, gpu, outcome.failure)
        return outcome.failure


def _recall(path: Path) -> Outcome | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        failure = json.loads(path.read_text())["failure"]
        if failure is None or (failure and isinstance(failure, str)):
            return Outcome(failure, True)
    return None


def _record(architecture: GatedArchitecture, gpu: driver.Gpu) -> Path:
    release = ""  # the driver's own, where the system shows it
    with suppress(OSError):
        release = Path("/sys/module/nvidia/version").read_text()
    sources = (include_directory(), "*.cuh"), (Path(__file__).parents[2], "*.py")
    versions = [*starmap(cache.digest_of, sources), nvrtc.version(), driver.version(), release]
    digest = hashlib.sha256(repr((_name_of(architecture), gpu.model, versions)).encode())
    return cache.directory() / f"self-check-{architecture.arch}-{digest.hexdigest()[:32]}.json"


def _name_of(architecture: GatedArchitecture) -> str:
    return f"{type(architecture).__module__}:{type(architecture).__qualname__}"


def _command(architecture: GatedArchitecture, index: int) -> list[str]:
    return [sys.executable, "-m", "distmm.kernels.self_check", _name_of(architecture), str(index)]


def _run_child(architecture: GatedArchitecture, index: int) -> Outcome:
    # The child must import the same distmm, and not one in whatever the working directory is now.
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    try:
        child = subprocess.run(
            _command(architecture, index),
            env={**os.environ, "PYTHONPATH": paths, "PYTHONSAFEPATH": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=CHILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Outcome(f"the check didn't finish within {CHILD_SECONDS:g} s", False)
    except OSError as error:
        return Outcome(f"the check couldn't start ({error})", False)
    if child.returncode == 0:
        return Outcome(None, True)
    if child.returncode == KERNEL_FAILED:
        return Outcome(_last_line(child.stdout), True)
    if child.returncode == -signal.SIGALRM:
        return Outcome(f"{_last_line(child.stdout)} hung for {architecture.launch_seconds} s", True)
    reason = f"status {child.returncode}; {_last_line(child.stderr)}"
    return Outcome(f"the check couldn't run ({reason})", False)


def _last_line(output: str) -> str:
    return (output.strip().splitlines() or ["no output"])[-1]
