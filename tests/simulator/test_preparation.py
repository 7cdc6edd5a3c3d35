"""`prepare` on the GPU's kernel classes, against what a call at each M really takes."""

from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cu

import distmm
from distmm.comm.communicator import Settings
from distmm.comm.group import communicator, dry
from distmm.core import prepare
from distmm.jit import driver, launch
from distmm.testing.split import SplitGroup

from .workloads import PORTABLE, Ranks

RANKS = 4


@pytest.fixture
def loaded():
    return set()


@pytest.fixture
def group(compiler, loaded):
    """The first of several ranks that one thread drives. Its kernels are noted, and never run."""

    def load(gpu, build):
        loaded.add(build)
        return SimpleNamespace(threads=32, shared_bytes=0)

    ranks = Ranks(compiler, 0, [PORTABLE] * RANKS, [16] * RANKS)
    with ranks, pytest.MonkeyPatch.context() as patch:
        target = distmm.Device("gpu", "cuda", compiler.architecture.arch)
        patch.setattr("distmm.comm.devices.describe", lambda device: target)
        patch.setattr(compiler.architecture, "declines", lambda call: None)
        patch.setattr(launch, "load", load)
        patch.setattr(cu, "cuLaunchKernel", None)
        patch.setattr(driver, "gpu", lambda index: ranks.gpus[0])
        patch.setattr(prepare, "_load", lambda gpu, builds: loaded.update(builds))
        patch.setattr(prepare, "_DENSE_ROWS", 256)
        made = SplitGroup(ranks.pool, ranks.links[0], Settings(), None)
        communicator(made).device = communicator(made).dry.device = torch.device("cpu")
        yield made


@pytest.mark.every_architecture
@pytest.mark.parametrize(
    "name", ["matmul_reduce_scatter", "matmul_all_reduce", "all_gather_matmul"]
)
def test_every_smaller_m_finds_its_kernel_and_its_room(group, loaded, name):
    """At N = 520 the all-reduce's one step ends at M = 504, where it takes the most room."""
    function, link = getattr(distmm, name), communicator(group).link
    a, b = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((700, 64), (64, 520)))

    def arguments(m):
        counts = group.counts(m)
        return (a[: counts[0]], {"counts": counts}) if "gather" in name else (a[:m], {})

    rows, options = arguments(700)
    needed = group.workspace_needed(function, rows, b, group, **options)
    assert not loaded and group.workspace_bytes == 0
    group.prepare(function, rows, b, group, **options)
    prepared, workspace = set(loaded), link.fabric.workspace
    assert len(prepared) > 1 and group.workspace_bytes == needed

    loaded.clear()
    twin = dry(group)
    communicator(twin).plans.clear()
    for m in range(1, 701):
        rows, options = arguments(m)
        function(rows, b, twin, **options)
    assert loaded == prepared and link.fabric.workspace is workspace


def test_the_rounded_room_of_packets_is_not_taken_for_padding(group, loaded):
    """4.2 MiB of partials get 8 MiB in each buffer, and still make one launch."""
    a, b = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((4, 8), (8, 550_000)))
    assert group.workspace_needed(distmm.matmul_reduce_scatter, a, b, group) >= 16 << 20
