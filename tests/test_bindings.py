"""The GPU code's use of cuda-bindings, as far as a machine with no GPU can check it."""

import ctypes
import functools
import re

from cuda.bindings import driver as cu
from support.launching import ROOT

from distmm.comm.memory import DeviceMemory


def test_every_name_exists_in_the_installed_release():
    sources = "".join(path.read_text() for path in (ROOT / "distmm").rglob("*.py"))
    names = set(re.findall(r"\bcu\.([\w.]+)", sources))
    assert len(names) > 40
    for name in names:
        functools.reduce(getattr, name.split("."), cu)


def test_an_ipc_handle_survives_the_trip_between_ranks():
    made, content = cu.CUipcMemHandle(), bytes(range(64))
    ctypes.memmove(made.getPtr(), content, 64)

    class Driverless(DeviceMemory):
        def __init__(self):
            pass

        def _call(self, function, argument, *flags):
            if function is cu.cuIpcGetMemHandle:
                return made
            return ctypes.string_at(argument.getPtr(), 64) == content

    memory = Driverless()
    assert memory.open(memory.export(0), 0) == 1
