"""The simulator's own behaviour, where the product's kernels don't show it."""

import random
import re
from ctypes import c_uint64

import pytest
import torch

from distmm.jit.build import Build, Struct, include_directory
from distmm.jit.tensor_map import TensorMap

from .compiler import HERE
from .machine import Machine, ModelError
from .workloads import integers


class Probe(Struct):
    cpp = "Probe"
    _fields_ = (("map", TensorMap), ("words", c_uint64), ("values", c_uint64 * 15))


def run(machine, entry, words, *values, threads=1, blocks=1, tensor_map=None, prelude=""):
    includes, shared = ("kernels/probes.cuh",), "sizeof(ProbeShared)"
    build = Build("probe", includes, entry, (Probe,), str(threads), shared, prelude=prelude)
    machine.run(build, blocks, Probe(tensor_map or TensorMap(), words.data_ptr(), values))


def swizzle(memory, span):
    """Swap the 16-byte units in each 128 bytes of 16-bit elements, by the line's number."""
    lines = memory.view(-1, 8, 8)
    units = torch.arange(8) ^ torch.arange(len(lines))[:, None] % max(1, span // 16)
    return lines.take_along_dim(units[..., None], 1).flatten()


def test_every_wrapper_has_a_model():
    def functions(folder):
        return {
            f"{header.name}: {name}"
            for header in folder.glob("*.cuh")
            if header.name != "base.cuh"  # the simulator includes the product's
            for name in re.findall(r"(?m)^(?:DISTMM_DEVICE|\[\[).*? (\w+)\(", header.read_text())
        }

    product = functions(include_directory() / "ptx")
    assert "tma.cuh: tma_store" in product
    assert product == functions(HERE / "ptx")


@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize("corner", [(8, 2, 1), (-8, -3, 0), (64, 14, 2)])
def test_a_box_is_swizzled_and_filled_with_zeros(compiler, span, corner):
    box = ((span or 48) // 2, 8, 2)
    tensor = torch.arange(1, 3 * 20 * 80 + 1, dtype=torch.int16).view(3, 20, 80)[..., :75]
    padded = torch.nn.functional.pad(tensor, [64] * 6)
    cols, rows, batches = (slice(64 + at, 64 + at + n) for at, n in zip(corner, box, strict=True))
    expected = padded[batches, rows, cols]
    shared = torch.ones(expected.numel(), dtype=torch.int16)
    with Machine(compiler, 0) as machine:
        encoded = machine.encode(tensor.data_ptr(), 2, (75, 20, 3), (160, 3200), box, span)
        run(machine, "load_box", shared, *corner, shared.nbytes, tensor_map=encoded)
    assert torch.equal(shared, swizzle(expected.flatten(), span))


@pytest.mark.parametrize(("span", "mode"), [(0, 0), (128, 1), (64, 2), (32, 3)])
@pytest.mark.parametrize("transposed", [False, True], ids=["K-major", "MN-major"])
def test_wgmma_reads_the_canonical_layouts(compiler, span, mode, transposed):
    """The ISA gives each as a shape and strides, in elements, for (M or N, K)."""
    width = (span or 16) // 2
    leading, stride = (1024, 512) if transposed else (64, 1024)
    if not transposed:
        shape, strides = (8, 8, 2, 8), (stride, width, 8 if span else leading, 1)
    elif span:
        shape, strides = (64 // width, width, 2, 8), (leading, 1, stride, width)
    else:
        leading, stride = stride, leading
        shape, strides = (8, 8, 2, 8), (stride, 1, leading, 8)
    a, b = integers(random.Random(span), 2, 64, 16)
    memory = torch.full((2, 8192), torch.nan, dtype=torch.bfloat16)
    for half, matrix in zip(memory, (a, b), strict=True):
        half.as_strided(shape, strides).copy_(matrix.view(shape))
    memory = swizzle(memory, span)
    descriptor = mode << 62 | stride // 8 << 32 | leading // 8 << 16
    with Machine(compiler, 0) as machine:
        entry = f"multiply<{int(transposed)}>"
        run(machine, entry, memory, descriptor, descriptor + 16384 // 16, threads=128)
    # [warp, lane / 4, lane % 4, 8 columns, 8 rows, column]
    registers = memory.view(torch.float32)[: 64 * 64].view(4, 8, 4, 8, 2, 2)
    assert torch.equal(registers.permute(0, 4, 1, 3, 2, 5).reshape(64, 64).double(), a @ b.T)


@pytest.mark.parametrize(("release", "outcomes"), [(True, {7}), (False, {0, 7})])
def test_a_strong_store_lands_as_late_as_its_ordering_allows(compiler, release, outcomes):
    seen = set()
    for seed in range(100):
        words = torch.zeros(3, dtype=torch.int64)
        with Machine(compiler, seed, [2]) as machine:
            run(machine, "pass_message", words, release, blocks=2)
        seen.add(words[2].item())
    assert seen == outcomes


def test_the_seed_alone_picks_the_interleaving(compiler):
    def turns(seed):
        words = torch.zeros(1 + 2 * 64, dtype=torch.int64)
        with Machine(compiler, seed, [2]) as machine:
            run(machine, "take_turns", words, threads=64, blocks=2)
        return tuple(words[1:].tolist())

    orders = [turns(seed) for seed in range(40)]
    assert orders == [turns(seed) for seed in range(40)]
    assert len(set(orders)) == 40
    assert {order[0] // 32 for order in orders} == {0, 1, 2, 3}


BARRIER = "auto& b = probe_shared().barrier; if (t == 0) mbarrier_init(b, 1); block_sync();"


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("p.words[t + 1] = 0;", "out of bounds: a write of 8 bytes by thread 63"),
        ("if (t == 0) load_once(p.words + 1);", "misaligned access"),
        ("p.words[t] = 1; warp_ballot(true); p.words[t ^ 1] = 2;", "data race"),
        ("p.words[t] = 1; warp_sync(); p.words[t ^ 32] = 2;", "data race"),
        ("tma_prefetch_map(p.map);", "never encoded"),
        ("if (t == 0) while (load_relaxed_sys(p.words) == 0) {}", "livelock"),
        (f"{BARRIER} if (t < 2) mbarrier_arrive_expect(b, 16);", "more arrivals than"),
        (f"{BARRIER} if (t < 2) mbarrier_arrive(b);", "before any wait saw"),
        (
            f"{BARRIER} if (t == 0) mbarrier_arrive_expect(b, 16);"
            "if (t == 33) while (!mbarrier_try_wait(b, 0)) {}"
            "if (t >= 32) warp_sync(); block_sync();",
            r"deadlock:\n"
            r"  rank 0 block 0 warp 0 lanes ffffffff: barrier.cta at .*\n"
            r"  rank 0 block 0 warp 1 lanes fffffffd: bar.warp.sync at .*\n"
            r"  rank 0 block 0 warp 1 lanes 00000002: mbarrier .* 0 arrivals and 16 bytes\) at .*$",
        ),
    ],
    ids=["bounds", "alignment", "vote", "warps", "map", "spin", "arrivals", "phases", "deadlock"],
)
def test_what_the_isa_leaves_undefined_is_reported(compiler, body, report):
    prelude = (
        f"using namespace ptx; void probe_body(Probe const& p, int t = threadIdx.x) {{{body}}}"
    )
    with Machine(compiler, 0) as machine, pytest.raises(ModelError, match=report):
        run(machine, "probe_body", torch.zeros(64, dtype=torch.int64), threads=64, prelude=prelude)
