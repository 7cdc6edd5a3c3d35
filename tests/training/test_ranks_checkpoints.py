"""Activation checkpoints within a compiled graph."""

from functools import partial

import pytest
import torch
from support.styles import assert_alike, block, step
from support.training import leaf, with_gradients
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import parallel
from torch.nn.functional import dropout, silu
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import distmm
from examples.train_llama import WIDTH

pytestmark = pytest.mark.compiles

GATHER, SCATTER, REDUCE = "all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"
MIN_CUT = "aot_eager_decomp_partition"  # chooses what to save as inductor does

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
checkpointed = partial(checkpoint, use_reentrant=False)


def swiglu(group, x, gate, up, down, counts=None):
    p, q = distmm.all_gather_matmul(x, [gate, up], group, counts=counts)
    return distmm.matmul_reduce_scatter(silu(p) * q, down, group, counts=counts)


def torchs_swiglu(mesh, x, gate, up, down):
    whole = collectives.all_gather_tensor_autograd(x, 0, mesh)
    partials = (silu(whole @ gate) * (whole @ up)) @ down
    return collectives.reduce_scatter_tensor_autograd(partials, "sum", 0, mesh) + 0


def inputs(group, rows=16, hidden=24):
    shapes = [(rows, 8), (8, hidden), (8, hidden), (hidden, 8)]
    return [leaf(*shape, seed=4 * group.rank + i) for i, shape in enumerate(shapes)]


def size(tensor):
    return tensor.untyped_storage().nbytes()


def saved_bytes(function, tensors, weights):
    """What a call keeps for its backward pass, apart from the weights."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = size(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*tensors)
    for weight in weights:
        saved.pop(weight.untyped_storage().data_ptr(), None)
    return sum(saved.values())


def agreeing_calls(function, eager, tensors):
    """Our collectives in both passes of `function`, whose results and gradients are `eager`'s."""
    expected = with_gradients(eager, tensors)
    torch.testing.assert_close(with_gradients(function, tensors), expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with_gradients(function, tensors)
    names = (event.name.removeprefix("distmm::") for event in profile.events())
    return [name for name in names if name in (GATHER, SCATTER, REDUCE)]


@pytest.mark.parametrize("backend", ["aot_eager", MIN_CUT])
def test_a_block_saves_no_more_than_torchs(group, mesh, backend):
    theirs, tensors = partial(torchs_swiglu, mesh), inputs(group)
    ours = compiled(lambda *x: checkpointed(partial(swiglu, group), *x), backend=backend)
    reference = compiled(lambda *x: checkpointed(theirs, *x), backend=backend)
    assert agreeing_calls(ours, theirs, tensors) == [GATHER, SCATTER, GATHER, GATHER, SCATTER]
    found, expected = (saved_bytes(call, tensors, tensors[1:]) for call in (ours, reference))
    assert size(tensors[0]) == found <= expected


def test_no_joined_weights_are_saved_without_a_checkpoint(group):
    def function(x, gate, up):
        return distmm.all_gather_matmul(x, [gate, up], group)

    tensors = inputs(group, hidden=20)[:3]  # at this size, saving them joined costs torch no more
    call = compiled(function, backend=MIN_CUT)
    assert saved_bytes(call, tensors, tensors[1:]) == group.size * size(tensors[0])


def saved_by(model, call, x):
    with torch.no_grad():
        weights = [weight.to_local() for weight in model.parameters()]
    return saved_bytes(call, [x], weights)


def test_the_styles_save_no_more_than_torchs(mesh):
    def saved(styles):
        ffn = block(mesh, styles).ffn
        return saved_by(ffn, compiled(lambda x: checkpointed(ffn, x)), leaf(3, 4, WIDTH))

    assert saved(distmm.nn) <= saved(parallel)


def test_a_llama_block_saves_only_its_input(mesh):
    model, seed = block(mesh, distmm.nn), mesh.get_rank()
    x = leaf(3, 4, WIDTH, seed=seed)
    call = compiled(lambda x: checkpointed(model, x), backend=MIN_CUT)
    assert_alike(step(model, x, call, seed), step(block(mesh, parallel), x, seed=seed))
    assert saved_by(model, call, x) == size(x)


@pytest.mark.parametrize(
    ("backend", "counts", "hidden"),
    [("aot_eager", [3, 2], [4, 6]), ("aot_eager", [3, 0], [4, 4]), ("inductor", [3, 0], [0, 4])],
    ids=str,
)
def test_two_blocks_make_the_same_calls_whatever_the_shards(group, backend, counts, hidden):
    def layer(x, *weights):
        return x + swiglu(group, x, *weights, counts)

    def function(x, *weights):
        return checkpointed(layer, checkpointed(layer, x, *weights), *weights)

    tensors = inputs(group, counts[group.rank], hidden[group.rank])
    call = compiled(function, backend=backend)
    calls = agreeing_calls(call, function, tensors)
    assert calls == [GATHER, SCATTER] * 2 + [GATHER, GATHER, SCATTER] * 2
    assert saved_bytes(call, tensors, tensors[1:]) == 2 * size(tensors[0])


def test_a_collective_is_repeated_though_one_rank_has_no_use_for_it(group):
    def layer(x, gate, up, down):
        total = distmm.matmul_all_reduce(gate.detach(), down.detach(), group)
        return swiglu(group, x @ total.cos() if group.rank else x, gate, up, down)

    call = compiled(lambda *x: checkpointed(layer, *x))
    calls = agreeing_calls(call, layer, inputs(group))
    assert calls == [REDUCE, GATHER, SCATTER, REDUCE, GATHER, GATHER, SCATTER]


@pytest.mark.parametrize(("kept", "repeats"), [(GATHER, [SCATTER]), (SCATTER, [GATHER] * 2)])
def test_a_policy_chooses_what_is_repeated(group, kept, repeats):
    def layer(x, *weights):
        return swiglu(group, swiglu(group, x, *weights).sin(), *weights)

    policy = [getattr(torch.ops.distmm, kept).default]
    contexts = partial(create_selective_checkpoint_contexts, policy)
    call = compiled(lambda *x: checkpointed(layer, *x, context_fn=contexts))
    calls = agreeing_calls(call, layer, inputs(group))
    assert calls == [GATHER, SCATTER] * 2 + repeats + [GATHER, SCATTER] * 2


def test_a_checkpoint_may_end_after_its_gather(group):
    def hidden(x, gate, up):
        p, q = distmm.all_gather_matmul(x, [gate, up], group)
        return silu(p) * q

    def function(x, gate, up, down):
        return distmm.matmul_reduce_scatter(checkpointed(hidden, x, gate, up), down, group)

    call, tensors = compiled(function, dynamic=True), inputs(group)
    assert agreeing_calls(call, function, tensors) == [GATHER, SCATTER, GATHER, GATHER, SCATTER]
    assert saved_bytes(call, tensors, tensors[1:]) <= size(tensors[0]) + 8  # a dynamic alpha


def test_dropout_keeps_its_mask(group):
    def layer(x, gate, up, down):
        p, q = distmm.all_gather_matmul(x, [gate, up], group)
        return distmm.matmul_reduce_scatter(dropout(p, 0.5) * q, down, group)

    found = []
    for function in (compiled(lambda *x: checkpointed(layer, *x)), layer):
        torch.manual_seed(0)
        found.append(with_gradients(function, inputs(group)))
    torch.testing.assert_close(*found)
