"""`distmm.nn` against torch's styles of the same names."""

import inspect
from functools import partial

import pytest
import torch
from support import data
from support.machine import DEVICE
from support.styles import OLDER_TORCH, Doubled, assert_alike, block, build, rows, step, whole_of
from support.training import Collectives, leaf
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.utils.checkpoint import checkpoint

import distmm
from examples.train_llama import WIDTH, Block

GATHER, SCATTER, REDUCE = "all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"

pytestmark = pytest.mark.filterwarnings("ignore:.* falls back to torch's parallel style")


def compare(make, plan, mesh, x, seed=0):
    """Returns the counts of our collectives, forward and backward."""
    ours, theirs = (build(make, plan, mesh, styles) for styles in (distmm.nn, parallel))
    with Collectives() as seen:
        found = step(ours, x, seed=seed)
    expected = step(theirs, x, seed=seed)
    assert_alike(found, expected)
    if isinstance(found["output"], DTensor):
        assert found["output"].placements == expected["output"].placements
    return {name: count for name, count in seen.counts.items() if "matmul" in name}


@pytest.mark.parametrize("name", ["ColwiseParallel", "PrepareModuleInput", "RowwiseParallel"])
def test_the_arguments_are_torchs(name):
    assert inspect.signature(getattr(distmm.nn, name)) == inspect.signature(getattr(parallel, name))


def test_state_dicts_are_unchanged(mesh):
    ours, theirs = (block(mesh, styles).state_dict() for styles in (distmm.nn, parallel))
    assert list(ours) == list(theirs)
    for found, expected in zip(ours.values(), theirs.values(), strict=True):
        assert found.placements == expected.placements
        data.assert_same(found.to_local(), expected.to_local())


def test_a_block_takes_two_fused_calls_each_way_for_each_half(mesh):
    model, x = block(mesh, distmm.nn), rows(mesh, 3, 4, WIDTH)
    with Collectives() as forward:
        y = model(x)
    with Collectives() as backward:
        y.sum().backward()
    assert forward.counts == backward.counts == {GATHER: 2, SCATTER: 2}
    with torch.inference_mode(), Collectives() as inference:
        data.assert_same(model(x.detach()), y.detach())
    assert inference.counts == forward.counts


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_block_agrees(mesh, checkpointed):
    model, x, seed = block(mesh, distmm.nn), rows(mesh, 3, 4, WIDTH), mesh.get_rank()
    call = partial(checkpoint, model, use_reentrant=False) if checkpointed else model
    assert_alike(step(model, x, call, seed), step(block(mesh, parallel), x, seed=seed))


def test_a_compiled_block_agrees_and_stays_fused(mesh):
    model, x, seed = block(mesh, distmm.nn), rows(mesh, 3, 4, WIDTH), mesh.get_rank()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def call(x):
        x = x + model.attention(model.attention_norm(x))
        return x + checkpoint(model.ffn, model.ffn_norm(x), use_reentrant=False)

    assert_alike(step(model, x, call, seed), step(block(mesh, parallel), x, seed=seed))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(model, x, call)
    calls = [event.name for event in profile.events()]
    assert calls.count(f"distmm::{GATHER}") == 5  # the checkpoint repeats one
    assert calls.count(f"distmm::{SCATTER}") == 4
    assert not any("c10d" in name for name in calls)


@pytest.mark.compiles
@pytest.mark.skipif(OLDER_TORCH, reason="it fails on a dynamic DTensor that such a graph returns")
def test_a_compiled_module_takes_an_uneven_length_next(mesh):
    """Its hook and its forward pass are separate graphs, and the second time they are dynamic."""
    ffn = block(mesh, distmm.nn, local=False).ffn
    call = torch.compile(ffn, fullgraph=True, backend="aot_eager")
    for length in (6, 9):
        x = distribute_tensor(leaf(3, length, WIDTH).detach(), mesh, [Shard(1)])
        assert_alike(step(ffn, x, call), step(ffn, x))


def test_a_block_under_autocast_is_as_accurate_as_torchs(mesh):
    x = rows(mesh, 3, 8, WIDTH, dtype=torch.float32)

    def run(styles, narrow):
        model = block(mesh, styles, dtype=torch.float32)
        call = torch.autocast(DEVICE, torch.bfloat16, enabled=narrow)(model.forward)
        with Collectives() as seen:
            found = step(model, x, call)
        own = {n: y.to_local() if isinstance(y, DTensor) else y for n, y in found.items()}
        return own, seen.counts

    (ours, counts), (theirs, _), (truth, _) = (
        run(distmm.nn, True),
        *map(run, [parallel] * 2, [True, False]),
    )
    assert counts == {GATHER: 4, SCATTER: 4}
    for name, exact in truth.items():
        assert (ours[name] - exact).norm() <= 2 * (theirs[name] - exact).norm(), name


def test_an_uneven_sequence_as_a_dtensor(mesh):
    whole = leaf(3, 7, WIDTH).detach()
    model = block(mesh, distmm.nn, local=False)
    torch.manual_seed(0)
    alone = Block(bias=True).to(DEVICE, torch.float64)
    found = step(
        model, distribute_tensor(whole, mesh, [Shard(1)]), lambda x: model(x).full_tensor()
    )
    found = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}
    assert_alike(found, step(alone, whole))


def test_an_uneven_sequence_as_plain_tensors_says_how_to_pass_it(mesh):
    model, x = block(mesh, distmm.nn), leaf(3, 4 - mesh.get_rank(), WIDTH)
    message = "DTensor that has the whole shape: set use_local_output=False"
    with pytest.raises(distmm.MismatchError, match=message), distmm.init(mesh) as group:
        model.ffn(x)
        group.synchronize()


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(
    ("given", "wanted", "calls"),
    [
        (Shard(1), None, {GATHER: 1, SCATTER: 1}),
        (Shard(0), Replicate(), {GATHER: 1, SCATTER: 1}),
        (Shard(1), Shard(1), {GATHER: 1, SCATTER: 1}),
        (Shard(2), None, {}),
        (None, None, {}),
    ],
    ids=str,
)
def test_colwise(mesh, given, wanted, calls, local):
    def plan(styles):
        layouts = {"input_layouts": given, "output_layouts": wanted}
        return styles.ColwiseParallel(**layouts, use_local_output=local)

    x = leaf(2, 4, 6 // (2 if given == Shard(2) else 1), seed=mesh.get_rank() * bool(given))
    assert compare(partial(nn.Linear, 6, 7), plan, mesh, x) == calls


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(
    ("given", "wanted", "calls"),
    [
        (None, Shard(1), {GATHER: 1, SCATTER: 1}),
        (None, Shard(0), {GATHER: 1, SCATTER: 1}),
        (Replicate(), Shard(-1), {GATHER: 1, SCATTER: 1}),
        (None, None, {REDUCE: 1}),
        (None, Partial(), {}),
    ],
    ids=str,
)
def test_rowwise(mesh, given, wanted, calls, local):
    def plan(styles):
        layouts = {"input_layouts": given, "output_layouts": wanted}
        return styles.RowwiseParallel(**layouts, use_local_output=local)

    x = leaf(2, 5, 6) if given else rows(mesh, 2, 5, 3)
    assert compare(partial(nn.Linear, 6, 4), plan, mesh, x) == calls


@pytest.mark.parametrize("style", ["ColwiseParallel", "RowwiseParallel"])
def test_other_layers_stay_torchs(mesh, style):
    def plan(styles):
        return getattr(styles, style)(input_layouts=Shard(0), output_layouts=Shard(0))

    assert compare(partial(Doubled, 6, 4), plan, mesh, rows(mesh, 2, 6)) == {}
    tokens = torch.tensor([[1, 4, mesh.get_rank()]], device=DEVICE)
    assert compare(partial(nn.Embedding, 6, 4), plan, mesh, tokens) == {}


class Branches(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(6, 4), nn.Linear(6, 4, bias=False), body

    def forward(self, x):
        return self.body(self, x)


def without_gradients(m, x):
    with torch.no_grad():
        gate = m.first(x)
    return gate * m.second(x)


def with_another_weight(m, x):
    weight = m.first.weight
    m.first.weight = nn.Parameter(2 * weight.detach(), requires_grad=False)
    gate = m.first(x)
    m.first.weight = weight
    return gate * m.second(x)


def with_a_change_to(name, m, x):
    with torch.no_grad():
        m.get_parameter(name).mul_(2)
    return m.first(x) * m.second(x)


def with_its_gradient_reversed(m, x):
    x.register_hook(torch.neg)
    return m.first(x) * m.second(x)


BODIES = {
    "both": lambda m, x: m.second(x) * m.first(x),
    "one": lambda m, x: m.second(x),
    "twice": lambda m, x: m.first(x) * m.first(x) + m.second(x),
    "changed": lambda m, x: m.first(x.sin()) * m.second(x),
    "read": lambda m, x: m.first(x) * m.second(x) + whole_of(x)[..., :2],
    "frozen": without_gradients,
    "replaced weight": with_another_weight,
    "changed weight": partial(with_a_change_to, "first.weight"),
    "changed bias": partial(with_a_change_to, "first.bias"),
    "hooked": with_its_gradient_reversed,
}


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("body", BODIES)
def test_a_module_may_do_anything_with_its_gathered_input(mesh, body, local):
    def plan(styles):
        layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        columns = dict.fromkeys(["0.first", "0.second"], styles.ColwiseParallel())
        return {**columns, "0": styles.PrepareModuleInput(**layouts, use_local_output=local)}

    def make():
        return nn.Sequential(Branches(BODIES[body]))

    calls = {GATHER: 1} if body == "hooked" else {GATHER: 1, SCATTER: 1}
    assert compare(make, plan, mesh, rows(mesh, 2, 3, 6)) == calls


@torch.no_grad()
def test_an_input_by_keyword_that_is_changed_in_place(mesh):
    def run(styles):
        model = build(
            partial(Branches, lambda m, x: m.first(x) + m.second(x.mul_(2))),
            lambda styles: dict.fromkeys(["first", "second"], styles.ColwiseParallel()),
            mesh,
            styles,
        )
        style = styles.PrepareModuleInput(
            input_kwarg_layouts={"x": Shard(1)}, desired_input_kwarg_layouts={"x": Replicate()}
        )
        with Collectives() as seen:
            return parallel.parallelize_module(model, mesh, style)(
                x=rows(mesh, 2, 3, 6)
            ), seen.counts

    ours, counts = run(distmm.nn)
    torch.testing.assert_close(ours, run(parallel)[0])
    assert counts == {GATHER: 1}
