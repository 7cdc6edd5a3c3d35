"""GPT-2 split over the ranks, and what `prepare` makes of its arguments."""

import numpy as np
import pytest
import torch
from support import data, downloads
from support.launching import launch
from support.machine import FULL

import distmm
from distmm.comm.device_link import BARRIER
from distmm.jit import launch as jit_launch
from distmm.jit import streams


def generate(ranks, *options):
    model, settings = downloads.gpt2()
    example = ("examples/generate_gpt2.py", "--model", model, "--check", "--tokens", 12)
    return launch("mpirun", ranks, *example, *options, **settings)[1]


@pytest.mark.parametrize("ranks", [2, 4] if FULL else [2])
def test_gpt2_gives_the_tokens_of_one_process(ranks):
    assert "the 12 tokens match" in generate(ranks, "--device", "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_gpt2_under_graphs_gives_the_logits_of_one_process(ranks):
    assert "the logits match" in generate(ranks, "--device", "cuda")


@pytest.fixture
def group():
    with distmm.init(device="cpu") as opened:
        yield opened


def test_bad_arguments(group):
    x = torch.ones(4, 4)
    with distmm.init(device="cpu") as other:
        for method in (group.prepare, group.workspace_needed):
            with pytest.raises(TypeError, match="function must be one of"):
                method(torch.matmul, x, x)
            with pytest.raises(TypeError, match="group"):
                method(distmm.matmul_all_reduce, x, x)
            with pytest.raises(ValueError, match="group must be this one"):
                method(distmm.matmul_all_reduce, x, x, other)
            with pytest.raises(ValueError, match="differ in K"):
                method(distmm.matmul_all_reduce, x, x[:3], group)
    with pytest.raises(ValueError, match="closed"):
        other.prepare(distmm.matmul, x, x)


def test_every_form_of_call(group):
    a, b = torch.ones(3, 5, 4), torch.ones(4, 6, requires_grad=True)
    narrow, scale = a[0].to(torch.float8_e4m3fn), torch.ones(5, 1)
    for function, operands, options in [
        *((distmm.matmul_reduce_scatter, (a, b), {"scatter_dim": dim}) for dim in range(3)),
        (distmm.matmul_reduce_scatter, (a[0], b.expand(2, 4, 6)), {"counts": [5]}),
        (distmm.matmul_reduce_scatter, (a, b), {"scatter_dim": 0, "counts": [3]}),
        (distmm.matmul_reduce_scatter, (a[:, :0], b), {}),
        (distmm.matmul_all_reduce, (np.ones((9, 5, 4)), np.ones((9, 4, 6))), {}),
        (distmm.matmul_all_reduce, (narrow, narrow.T), {"scale_a": scale, "scale_b": 2.0}),
        *((distmm.all_gather_matmul, (a, [b, b]), {"gather_dim": dim}) for dim in range(3)),
        (distmm.all_gather_matmul, (narrow, narrow.T), {"scale_a": scale, "counts": [5]}),
    ]:
        with distmm.init(device="cpu") as fresh:
            needed = fresh.workspace_needed(function, *operands, fresh, **options)
            fresh.prepare(function, *operands, fresh, **options)
            assert fresh.workspace_bytes == needed
    assert group.workspace_needed(distmm.matmul, a, b) == 0


def test_under_autocast_the_narrow_call_is_prepared(group):
    x = torch.ones(256, 256)
    narrow = group.workspace_needed(distmm.matmul_all_reduce, x.bfloat16(), x.bfloat16(), group)
    with torch.autocast("cpu"):
        group.prepare(distmm.matmul_all_reduce, x, x, group)
        assert group.workspace_bytes == narrow
        out = torch.empty_like(x)  # which keeps autocast away
        assert group.workspace_needed(distmm.matmul_all_reduce, x, x, group, out=out) > narrow


def test_a_users_kernel_runs_for_prepare_but_not_for_workspace_needed(group, registry):
    made = []

    @distmm.register("matmul_all_reduce", type="cpu")
    class Noted:
        def __init__(self, call):
            made.append(call.m)

        def __call__(self, a, b, bias, out):
            pass

    x = torch.ones(6, 6)
    assert group.workspace_needed(distmm.matmul_all_reduce, x, x, group) == 0 and not made
    group.prepare(distmm.matmul_all_reduce, x, x, group)
    assert sorted(made) == [1, 2, 4, 6]


def test_no_kernel_is_loaded_inside_a_capture(monkeypatch):
    class Gpu:
        index = 0

    monkeypatch.setattr(streams, "capturing", lambda index: True)
    with pytest.raises(ValueError, match=r"compiled or loaded.*group\.prepare"):
        jit_launch.load(Gpu(), BARRIER)


@pytest.mark.gpu
def test_a_local_matmul_is_captured_at_a_size_that_never_ran(device):
    a, b = (data.integers(s, torch.bfloat16, 0).to(device) for s in ((64, 4096), (4096, 512)))
    graph = torch.cuda.CUDAGraph()
    with distmm.init(device=device) as group:
        group.prepare(distmm.matmul, a, b)
        with torch.cuda.graph(graph):
            result = distmm.matmul(a[:24], b)
        graph.replay()
        data.assert_same(result, data.promised_product(a[:24], b))
