"""torch's own operators and compiler pass, after `symm_mem.install`."""

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist
import torch.distributed._symmetric_memory as theirs
from support import data, docs
from support.machine import DEVICE, FULL
from support.styles import block
from support.training import assert_as_accurate_overall, is_fused, runs_by_name
from torch.distributed.tensor import parallel

import distmm
from examples.train_llama import WIDTH, Block

GATHER, SCATTER = "all_gather_matmul", "matmul_reduce_scatter"
OPERATORS = torch.ops.symm_mem

pytestmark = pytest.mark.filterwarnings("ignore:`enable_symm_mem_for_group` is deprecated")


@pytest.fixture
def name(group):
    yield dist.group.WORLD.group_name
    distmm.symm_mem.uninstall()


@pytest.fixture
def compiler(name, monkeypatch):
    """The pass starts off. Its switch isn't in the key of torch's cache, so that is off too."""
    if DEVICE == "cpu":  # the pass asks for NCCL, but doesn't use it
        monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    settings = {"_micro_pipeline_tp": False, "fx_graph_cache": False}
    settings["triton.autotune_pointwise"] = False  # which is slow where ranks share a GPU
    with (
        torch._inductor.config.patch(settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def integers(*shape, dtype=torch.bfloat16):
    return data.integers(shape, torch.float32, dist.get_rank()).to(DEVICE).to(dtype)


def fused(calls):
    assert all(map(is_fused, calls)), calls
    return runs_by_name(calls)


def test_the_operators_run_distmm_between_install_and_uninstall(name):
    a, b = integers(2, 4, 16), integers(16, 8)

    def call(operator, *args):
        """The kernel for GPUs, whatever the device. In its test mode torch's runs on any."""
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
        with theirs._test_mode():
            return torch.library.get_kernel(operator.default, "CUDA").call_boxed(keys, *args)

    def both():
        with distmm.record() as calls:
            gathered = call(OPERATORS.fused_all_gather_matmul, a, [b], 1, name)
            shard = call(OPERATORS.fused_matmul_reduce_scatter, a, b, "sum", 1, name)
        return (gathered, shard), fused(calls)

    expected, _ = both()
    for _ in range(2):
        distmm.symm_mem.install(), distmm.symm_mem.install()
        results, counts = both()
        data.assert_same(results, expected)
        assert counts == {GATHER: 1, SCATTER: 1}
        distmm.symm_mem.uninstall()
        results, counts = both()
        data.assert_same(results, expected)
        assert not counts


def test_like_torchs_the_operators_ignore_autocast(name):
    distmm.symm_mem.install()
    a = integers(4, 4, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        whole, (product,) = OPERATORS.fused_all_gather_matmul(a, [a], 0, name, return_A=False)
    assert whole is None and product.dtype == torch.float32


def test_what_distmm_cant_take_keeps_torchs_kernel(name):
    a, b = integers(32, 16, dtype=torch.float8_e5m2), integers(16, 16, dtype=torch.float8_e4m3fn).T
    one = torch.ones((), device=DEVICE)
    arguments = (a, b, one, one, "sum", 0, 0, name, [32, 16], None, None, torch.bfloat16)
    distmm.symm_mem.install()
    with theirs._test_mode(), distmm.record() as calls:
        shard = OPERATORS.fused_scaled_matmul_reduce_scatter(*arguments)
    expected = distmm.symm_mem.fused_matmul_reduce_scatter(
        a.bfloat16(), b.bfloat16(), "sum", 0, name
    )
    data.assert_same(shard, expected)
    (entry,) = calls
    assert entry.name == "symm_mem.fused_scaled_matmul_reduce_scatter"
    assert entry.fallback.startswith("A has dtype float8_e5m2")


def test_the_example_in_the_docs(compiler, group):
    source = docs.example("adoption.md", "Async tensor parallelism")
    torch.manual_seed(group.rank)
    found = docs.run(source.replace('"cuda"', f'"{DEVICE}"'))
    assert fused(found["calls"]) == {GATHER: 2, SCATTER: 2}

    model, x = found["model"], found["x"]
    weights = [weight.full_tensor() for weight in model.parameters()]

    def alone(dtype):
        """This rank's rows depend on no other's."""
        own, (up, down) = x.detach().to(dtype).requires_grad_(), (w.to(dtype) for w in weights)
        y = (own @ up.T).relu() @ down.T
        return y, *torch.autograd.grad(y.sum(), own)

    for results in zip((found["y"], x.grad), alone(x.dtype), alone(torch.float64), strict=True):
        assert_as_accurate_overall(*results)


@pytest.mark.skipif(DEVICE == "cpu" and not FULL, reason="compiling it for a CPU takes long")
def test_a_llama_block_under_torchs_styles_trains_with_the_same_loss(compiler, name, mesh):
    """The loss and the gradients, against one process in float64 and torch's eager styles."""
    dtype, rank, ranks = torch.bfloat16, mesh.get_rank(), mesh.size()
    batches = data.normal((3, 2, 64, WIDTH), dtype, 0).to(DEVICE)

    def train(model, call, share):
        losses, optimizer = [], torch.optim.SGD(model.parameters(), 1e-5, foreach=False)
        for batch in batches:
            optimizer.zero_grad()
            x = share(batch).requires_grad_()
            losses.append(call(x).double().square().sum(-1))  # of each token
            losses[-1].sum().backward()
            optimizer.step()
        return torch.stack(losses).detach(), x.grad, [weight.grad for weight in model.parameters()]

    def own(x):
        return x.chunk(ranks, -2)[rank].clone()

    def parallel_results(compiled):
        model = block(mesh, parallel, dtype=dtype, bias=False)
        call = torch.compile(model, fullgraph=True, dynamic=False) if compiled else model
        losses, of_input, of_weights = train(model, call, own)
        return losses, of_input, torch.cat([x.full_tensor().flatten() for x in of_weights])

    torch.manual_seed(0)
    single = Block().to(DEVICE, dtype).double()
    losses, of_input, of_weights = train(single, single, torch.Tensor.double)
    truth = (
        own(losses[..., None])[..., 0],
        own(of_input),
        torch.cat([x.flatten() for x in of_weights]),
    )
    eager = parallel_results(compiled=False)

    distmm.symm_mem.install()
    theirs.enable_symm_mem_for_group(name)
    torch._inductor.config._micro_pipeline_tp = True
    with distmm.record() as calls:
        ours = parallel_results(compiled=True)
    for results in zip(ours, eager, truth, strict=True):
        assert_as_accurate_overall(*results)
    # Backward, the column layers' products are added before their scatter, which torch can't fuse.
    assert fused(calls) == {GATHER: 4 * len(batches), SCATTER: 2 * len(batches)}, calls
