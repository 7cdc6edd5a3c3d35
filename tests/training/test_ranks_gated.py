"""`GatedMLPParallel` against the same MLP under torch's styles."""

import copy

import pytest
import torch
from support import data
from support.machine import DEVICE
from support.styles import Doubled, assert_alike, build, rows, step
from support.training import leaf
from torch import nn
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn import functional

import distmm


class MLP(nn.Module):
    """Its layers' names and order say nothing of their roles."""

    def __init__(self, activation=None, bias=True, width=13):
        super().__init__()
        self.w2, self.w3, self.w1 = (
            nn.Linear(width, 8, bias),
            nn.Linear(8, width, bias),
            nn.Linear(8, width, bias),
        )
        self.activation, self.dropout = activation or nn.SiLU(), nn.Dropout(0.0)

    def forward(self, x):
        return self.dropout(self.w2(self.w3(x) * self.activation(self.w1(x))))


def pair(mesh, layout, make=MLP, dtype=torch.float64):
    ours = distmm.nn.GatedMLPParallel(input_layouts=layout, output_layouts=layout)
    plan = dict.fromkeys(
        ["w1", "w3"], parallel.ColwiseParallel(input_layouts=layout, use_local_output=False)
    )
    plan["w2"] = parallel.RowwiseParallel(output_layouts=layout)
    return build(make, lambda _: ours, mesh, None, dtype), build(
        make, lambda _: plan, mesh, None, dtype
    )


def ran(calls):
    return [line.split()[0] for line in str(calls).splitlines() if "[" in line]


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.GELU("tanh")], ids=str)
@pytest.mark.parametrize("layout", [Shard(1), Replicate()], ids=str)
def test_two_launches_give_torchs_output_and_gradients(mesh, layout, activation):
    ours, theirs = pair(mesh, layout, lambda: MLP(activation, bias=layout.is_shard()))
    x = rows(mesh, 2, 3, 8) if layout.is_shard() else leaf(2, 3, 8, dtype=torch.float64)
    assert_alike(step(ours, x), step(theirs, x))
    with distmm.record() as calls:
        ours(x=x)
    sharded = ["all_gather_matmul", "matmul_reduce_scatter"]
    assert ran(calls) == (sharded if layout.is_shard() else ["matmul", "matmul_all_reduce"])
    for name, expected in theirs.state_dict().items():
        found = ours.state_dict()[name]
        assert found.placements == expected.placements
        data.assert_same(found.to_local(), expected.to_local())


@pytest.mark.skipif(DEVICE != "cuda", reason="counts the GPU's launches")
def test_nothing_else_runs_on_the_gpu(mesh):
    ours, _ = pair(mesh, Shard(1), lambda: MLP(width=256), torch.bfloat16)
    x = rows(mesh, 2, 32, 8, dtype=torch.bfloat16)
    ours(x)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ours(x)
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert launches == ["distmm_all_gather", "distmm_reduction"]


def hooked(model):
    model.activation.register_forward_hook(lambda module, inputs, output: 2 * output)


def adapted(model):
    model.w1.__class__ = Doubled


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hooked, "a hook"),
        (adapted, "a forward of its own"),
        (lambda model: setattr(model, "activation", nn.ReLU()), "has changed"),
        (lambda model: setattr(model.dropout, "p", 1.0), "has changed"),
    ],
)
def test_a_later_change_to_the_module_takes_effect(mesh, change, reason):
    models, x = pair(mesh, Shard(1)), rows(mesh, 2, 3, 8)
    for model in models:
        change(model)
    with distmm.record() as calls:
        assert_alike(*(step(model, x) for model in models))
    assert reason in str(calls)


def test_a_copy_has_its_own_weights(mesh):
    (ours, theirs), x = pair(mesh, Shard(1)), rows(mesh, 2, 3, 8)
    twin = copy.deepcopy(ours)
    nn.init.zeros_(ours.w1.weight)
    with distmm.record() as calls:
        assert_alike(step(twin, x), step(theirs, x))
    assert "has changed" not in str(calls)


@pytest.mark.compiles
def test_it_compiles_whole(mesh):
    (ours, theirs), x = pair(mesh, Shard(1), lambda: MLP(width=12)), rows(mesh, 2, 3, 8)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_alike(step(ours, x, compiled), step(theirs, x))


class Clamped(nn.Module):
    def forward(self, x):
        return functional.silu(x.clamp(max=7))


def with_dropout():
    model = MLP().eval()
    model.dropout.p = 0.1
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: MLP(nn.ReLU()),
        lambda: MLP(Clamped()),
        lambda: MLP(nn.PReLU()),
        with_dropout,
        lambda: nn.Linear(8, 8),
    ],
)
def test_a_module_that_computes_something_else_is_refused(mesh, make):
    with pytest.raises(ValueError, match=r"needs \w+ to compute down\(activation"):
        parallel.parallelize_module(make(), mesh, distmm.nn.GatedMLPParallel())
