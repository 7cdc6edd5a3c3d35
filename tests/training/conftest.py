"""All but test_training.py runs on every rank of the jobs which that file starts."""

import os

import pytest
import torch
import torch.distributed as dist
from support.launching import UNDER_TORCHRUN
from support.machine import DEVICE, share_one_gpu
from torch.distributed.device_mesh import init_device_mesh

import distmm

collect_ignore_glob = [] if UNDER_TORCHRUN else ["test_ranks_*.py"]

MARKERS = {
    "compiles": "spends its time in torch's compiler whatever the device, so GPUs leave it out",
    "grid": "needs a 2 x 2 mesh, so it runs on four ranks only",
    "empty_shards": "runs on four CPU ranks too, where some of its shards are empty",
    "pretrained": "needs a model that may have to be downloaded",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.fixture(scope="session")
def job():
    if DEVICE == "cuda":
        if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
            share_one_gpu()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def group(job):
    with distmm.init(device=DEVICE, timeout=120) as opened:
        yield opened


@pytest.fixture(scope="session")
def mesh(group):
    return init_device_mesh(DEVICE, (group.size,))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    if UNDER_TORCHRUN:
        torch.compiler.reset()


@pytest.fixture
def transformers_enabled(group, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # which transformers would download for a GPU
    if DEVICE == "cuda":
        # transformers takes this for the GPU's number, but the ranks may share one.
        monkeypatch.setenv("LOCAL_RANK", str(group.device.index))
    else:  # it also takes a GPU wherever there is one
        monkeypatch.setattr(torch._C, "_get_accelerator", lambda *_: torch.device("cpu"))
    distmm.transformers.enable()
    yield
    distmm.transformers.disable()
