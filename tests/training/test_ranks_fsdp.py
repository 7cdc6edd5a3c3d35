"""Tensor parallelism and FSDP2 on a 2 x 2 mesh."""

import pytest
import torch
from support.machine import DEVICE
from support.styles import assert_alike, block, step
from support.training import Collectives, leaf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import distmm
from examples.train_llama import WIDTH

pytestmark = pytest.mark.grid


@pytest.fixture(scope="module")
def grid(job):
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))


@pytest.mark.parametrize("apart", [(), ("attention", "ffn.up")], ids=str)
def test_agrees_with_dtensor(grid, apart):
    """A layer that FSDP wraps by itself has no weight yet when its module's input is gathered."""
    rank = grid.get_rank()
    x = leaf(3, 4, WIDTH, seed=rank)

    def two_steps(styles):
        model = block(grid["tp"], styles)
        for name in (*apart, ""):
            fully_shard(model.get_submodule(name), mesh=grid["dp"])
        first = step(model, x, seed=rank)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter -= 0.01 * first[name]
        with Collectives() as seen:
            return step(model, x, seed=rank), seen.counts

    ours, counts = two_steps(distmm.nn)
    assert_alike(ours, two_steps(parallel)[0])
    assert counts["all_gather_matmul"] == counts["matmul_reduce_scatter"] == 4
