"""The public functions on a simulated GPU. Their tensors are the CPU's."""

import random
from contextlib import contextmanager

import pytest
import torch
from support.forcing import forcing

import distmm
from distmm.comm.group import communicator
from distmm.core import prepare

from .machine import Machine
from .workloads import integers

RANKS = 3  # for which the other tests have built the kernels


class Mirror(Machine):
    def draw(self, *shape):
        return integers(self.rng, *shape).bfloat16()

    def operands(self, batch, m, n, k=8):
        a, b = self.draw(batch, m, k), self.draw(k, n)
        return a, b, a.double() @ b.double()


@contextmanager
def _standing_in(machine, compiler, kernel, describer, **choices):
    target = distmm.Device("gpu", "cuda", compiler.architecture.arch if kernel else "")
    with machine, pytest.MonkeyPatch.context() as patch, forcing(tile=kernel, **choices):
        patch.setattr(f"{describer}.describe", lambda device: target)
        patch.setattr("distmm.jit.driver.gpu", lambda index: machine.gpus[0])
        patch.setattr(compiler.architecture, "declines", lambda call: None)
        yield patch


@contextmanager
def local(compiler, tile, seed=0, clusters=1):
    """Within it, `matmul` runs on that many clusters, with that tile."""
    machine = Machine(compiler, seed, [clusters * tile.cluster * tile.launch_cluster], eager=True)
    with _standing_in(machine, compiler, tile, "distmm.kernels.select"):
        yield
    assert machine.now_ns > 0, "no kernel ran"


@contextmanager
def mirror(compiler, kernel, steps=None, packets=None, **keywords):
    """torch multiplies wherever cuBLAS or a local `matmul` would."""
    machine = Mirror(compiler, 0, [2], eager=True)
    choices = {"steps": steps, "packets": packets}
    with _standing_in(machine, compiler, kernel, "distmm.comm.devices", **choices) as patch:
        patch.setattr("distmm.testing.mirrors.activate_gpu", lambda _: torch.device("cuda", 0))
        patch.setattr("distmm.testing.mirrors.DeviceMemory", lambda gpu: machine)
        patch.setattr(prepare, "_load", lambda gpu, builds: None)
        machine.rng = random.Random(0)
        with distmm.testing.mirror(RANKS, **keywords) as group:
            communicator(group).device = torch.device("cpu")
            yield machine, group
