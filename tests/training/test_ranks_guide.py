"""The examples of docs/training.md, on two ranks."""

import torch
import torch.distributed as dist
from support import data, docs
from support.machine import DEVICE
from support.styles import build, rows
from support.training import leaf, runs_by_name
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.nn import functional

import distmm
from distmm.comm import names
from distmm.comm.group import communicator

GATHER, SCATTER = "all_gather_matmul", "matmul_reduce_scatter"


def test_the_parallel_styles(group):
    source = docs.example("training.md", "Training")
    torch.manual_seed(group.rank)
    with distmm.record() as calls:
        found = docs.run(source.replace('mesh("cpu"', f'mesh("{DEVICE}"'))
    runs = runs_by_name(calls)
    assert (runs[GATHER], runs[SCATTER]) == (2, 1)  # the input needs no gradient

    w1, b1, w2, b2 = (x.full_tensor().detach() for x in found["model"].parameters())
    expected = functional.gelu(found["x"] @ w1.T + b1) @ w2.T + b2
    torch.testing.assert_close(found["y"].detach(), expected, rtol=1e-4, atol=1e-4)
    data.assert_same(found["model"][2].bias.grad.full_tensor(), torch.full_like(b2, 16))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def test_a_gated_mlp(mesh):
    def make():
        return nn.ModuleDict({"feed_forward": Gated()})

    plan = docs.run(docs.example("training.md", "A gated MLP in two launches"), Shard=Shard)["plan"]
    model, x = build(make, lambda _: plan, mesh, None), rows(mesh, 2, 3, 8)
    with distmm.record() as calls:
        y = model.feed_forward(x)
    assert [entry.name for entry in calls] == [GATHER, SCATTER]
    torch.manual_seed(0)
    torch.testing.assert_close(y, make().to(x).feed_forward(x))


def test_a_group_of_ones_own(group):
    mesh = init_device_mesh(DEVICE, (group.size,), mesh_dim_names=("tp",))
    found = docs.run(docs.example("training.md", "Which group"), distmm=distmm, mesh=mesh)
    with found["group"] as own:
        assert names.resolve(names.of_process_group(mesh["tp"].get_group())) is own
        assert own.size == group.size and communicator(own).settings.strict


def test_the_stand_ins_for_symm_mem(group):
    every_a, (b, b1, b2) = leaf(group.size, 4, 6).detach(), leaf(3, 6, 5, seed=1).detach()
    given = {"A": every_a[group.rank], "B": b, "B1": b1, "B2": b2, "scatter_dim": 0}
    source = docs.example("training.md", "In place of `torch.ops.symm_mem`")
    found = docs.run(source, **given, gather_dim=0, process_group=dist.group.WORLD)
    torch.testing.assert_close(found["shard"], (every_a @ b).sum(0).chunk(group.size)[group.rank])
    data.assert_same(found["gathered"], whole := every_a.flatten(0, 1))
    torch.testing.assert_close(found["products"], [whole @ b1, whole @ b2])
