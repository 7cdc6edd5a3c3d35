"""A backward pass for the inputs only, then one for the weights, as zero-bubble pipelines run."""

from collections import Counter

import pytest
import torch
from support.styles import OLDER_TORCH, assert_alike, block, step
from support.training import Collectives, leaf
from torch.distributed.pipelining.stage import stage_backward_input, stage_backward_weight
from torch.distributed.tensor import parallel

import distmm
from examples.train_llama import WIDTH

FREES_NODES = "its pipelining frees any autograd.Function's node unless the result is held"
OPERATIONS = [
    "matmul",
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "matmul_all_reduce",
    "matmul_reduce_scatter_norm",
    "matmul_all_reduce_norm",
]


class Work(Collectives):
    """Also counts the products for inputs, which are distmm's, and for weights, torch's."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.name() in ("distmm::matmul", "aten::mm"):
            self.counts[function.name()] += 1
        return super().__torch_dispatch__(function, types, args, kwargs)


def stage(name, group):
    """Its input, its parameters, its results and the gradients that arrive at them."""
    x = leaf(5, 3, seed=group.rank)
    parameters = [leaf(4, 3, seed=group.rank + 2), leaf(4, seed=4)]
    b, named = parameters[0].T, {"bias": parameters[1]}
    if name != "matmul":
        named["group"] = group
    if name == "all_gather_matmul":
        parameters.append(leaf(3, 4, seed=5))
        b, named["bias"] = [b, parameters[2]], [parameters[1], None]
    if name.endswith("norm"):
        parameters.append(named.setdefault("weight", leaf(4, seed=6)))
    results = getattr(distmm, name)(x, b, **named)
    x.held = results if OLDER_TORCH else None
    results = [y.sin() for y in ([results] if isinstance(results, torch.Tensor) else results)]
    arriving = [leaf(*y.shape, seed=7 + i).detach() for i, y in enumerate(results)]
    return x, parameters, results, arriving


def in_one_pass(name, group):
    x, parameters, results, arriving = stage(name, group)
    with Work() as work:
        return torch.autograd.grad(results, [x, *parameters], arriving), work.counts


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_pipeline_does_everything_once(group, name):
    expected, once = in_one_pass(name, group)
    x, parameters, results, arriving = stage(name, group)
    with Work() as first:
        _, noted = stage_backward_input(results, arriving, [x], iter(parameters))
    with Work() as second:
        stage_backward_weight(iter(parameters), noted)
    assert list(second.counts) == ["aten::mm"] and "aten::mm" not in first.counts
    assert first.counts + second.counts == once
    torch.testing.assert_close([y.grad for y in (x, *parameters)], list(expected))


@pytest.mark.parametrize("name", OPERATIONS)
def test_two_plain_passes(group, name):
    """The second may bring other gradients, so it gathers a scattered result's, as torch does."""
    expected, once = in_one_pass(name, group)
    x, parameters, results, arriving = stage(name, group)
    with Work() as first:
        (of_x,) = torch.autograd.grad(results, x, arriving, retain_graph=True)
    with Work() as second:
        doubled = torch.autograd.grad(results, parameters, [2 * g for g in arriving])
    assert "aten::mm" not in first.counts
    assert first.counts + second.counts == once + Counter(all_gather_matmul="scatter" in name)
    torch.testing.assert_close([of_x, *(g / 2 for g in doubled)], list(expected))


def test_one_weight_of_several_may_be_wanted(group):
    expected, _ = in_one_pass("all_gather_matmul", group)
    _, parameters, results, arriving = stage("all_gather_matmul", group)
    with Work() as work:
        torch.autograd.backward(results, arriving, inputs=parameters[2])
    assert work.counts == {"aten::mm": 1}
    torch.testing.assert_close(parameters[2].grad, expected[3])


@pytest.mark.skipif(OLDER_TORCH, reason=FREES_NODES)
def test_a_block_in_a_pipeline(mesh):
    model, x = block(mesh, distmm.nn), leaf(3, 4, WIDTH, seed=mesh.get_rank())
    y = model(x)
    with Collectives() as seen:
        arriving = [leaf(*y.shape).detach()]
        _, noted = stage_backward_input([y], arriving, [x], model.parameters())
        stage_backward_weight(model.parameters(), noted)
    assert seen.counts == {"all_gather_matmul": 2, "matmul_reduce_scatter": 2}
    found = {"output": y, "input": x.grad} | {n: p.grad for n, p in model.named_parameters()}
    assert_alike(found, step(block(mesh, parallel), x))
