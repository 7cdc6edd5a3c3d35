"""Less usual programs that work with a release, and so must keep working."""

import numpy as np
import pytest
import torch
from support import data
from torch._dynamo import compiled_autograd
from torch.fx.experimental.proxy_tensor import make_fx

import distmm

CPU = distmm.Device("cpu")


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def group():
    with distmm.init(device="cpu") as opened:
        yield opened


@pytest.fixture
def operands():
    return data.integers((4, 6), torch.float32, 0), data.integers((6, 8), torch.float32, 1)


@pytest.mark.parametrize("gradients", [False, True])
def test_tracing_before_dispatch_records_the_operator(group, operands, gradients):
    a, b = operands
    trace = make_fx(lambda a, b: distmm.matmul_all_reduce(a, b, group), pre_dispatch=True)
    assert "distmm.matmul_all_reduce" in trace(a, b.requires_grad_(gradients)).code


@pytest.mark.parametrize("multiply", [distmm.matmul, torch.ops.distmm.matmul])
def test_compiled_autograd_takes_the_whole_backward_pass(operands, multiply):
    a, b = operands
    loss = multiply(a, b.requires_grad_()).sum()
    torch.compiler.reset()
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    data.assert_same(b.grad, a.T @ torch.ones(4, 8))


def test_vmap_over_a_call_with_gradients(operands):
    a, b = operands[0], torch.nn.Parameter(operands[1])
    results = torch.vmap(lambda x: distmm.matmul(x, b))(torch.stack([a, 2 * a]))
    data.assert_same(results[1], 2 * a @ b)
    results.sum().backward()
    data.assert_same(b.grad, 3 * a.T @ torch.ones(4, 8))


def test_a_mask_that_hides_nothing(operands):
    a, b = (x.numpy() for x in operands)
    assert np.array_equal(distmm.matmul(np.ma.array(a), b), a @ b)


def test_a_subclass_under_autocast_and_with_counts_from_an_iterator(group, operands):
    a, b = operands[0].as_subclass(Tagged), operands[1]
    with torch.autocast("cpu"):
        assert type(distmm.matmul(a, b)) is Tagged
    result = distmm.matmul_reduce_scatter(a, b, group, counts=iter([4]))
    data.assert_same(result, operands[0] @ b)


def test_a_kernel_is_made_once_with_or_without_out(registry, group, operands):
    made, stock = [], distmm.select("matmul_reduce_scatter", CPU)

    @distmm.register("matmul_reduce_scatter", type="cpu")
    class Counted(stock):
        def __init__(self, call):
            made.append(call)
            super().__init__(call)

    out = torch.empty(4, 8)
    for each in (out, None, out):
        result = distmm.matmul_reduce_scatter(*operands, group, out=each)
        data.assert_same(result, operands[0] @ operands[1])
    assert len(made) == 1


def test_a_wrapper_may_pass_keywords_by_position(registry, group, operands):
    @distmm.register("all_gather_matmul", type="cpu")
    class Gather(distmm.select("all_gather_matmul", CPU)):
        def __call__(self, a, b, bias, out, gathered):
            super().__call__(a, b, bias, out, gathered)

    @distmm.register("matmul_all_reduce_norm", type="cpu")
    class Norm(distmm.select("matmul_all_reduce_norm", CPU)):
        def __call__(self, a, b, bias, out, normed, residual, weight, norm_bias):
            super().__call__(a, b, bias, out, normed, residual, weight, norm_bias)

    product = operands[0] @ operands[1]
    data.assert_same(distmm.all_gather_matmul(*operands, group), product)
    y, h = distmm.matmul_all_reduce_norm(*operands, group, weight=torch.ones(8))
    data.assert_same(h, product)
    torch.testing.assert_close(y, torch.rms_norm(product, [8], eps=1e-6))
