"""`matmul(..., writer=)`. tests/simulator/test_user_writers.py runs the kernels with no GPU."""

import os
import re
import sys

import numpy as np
import pytest
import torch
from support import data, docs, writers
from support.launching import environment, run
from support.machine import DEVICE, HOPPER

import distmm
from distmm.cli.main import main
from distmm.core.writer import code_of
from distmm.jit import cache, nvrtc
from distmm.kernels.arch import ARCHITECTURES
from distmm.kernels.call import FP8, MatmulCall
from distmm.kernels.user_writer import UserWriter, no_tile_for

BF16 = torch.bfloat16
every_architecture = pytest.mark.parametrize(
    "architecture", ARCHITECTURES.values(), ids=lambda f: f.arch
)


def laid_out(writer, out_dtype=BF16, arch="sm_90a"):
    return UserWriter(code_of(writer), out_dtype, arch)


def plain(folder, text=writers.PLAIN, **changes):
    params = writers.plain_params(torch.empty(4, 4), **changes)
    return distmm.Writer(writers.plain_header(folder, text=text), "mine::Plain", params)


@every_architecture
def test_the_example_compiles(architecture):
    writer = laid_out(writers.amax_writer(None), arch=architecture.arch)
    for dtype in {BF16, FP8} & set(architecture.dtypes):
        tile = min(architecture.tiles(dtype, "writer"))
        assert (
            " 0 bytes spill"
            in cache.compiled(writer.build(architecture, dtype, tile), architecture.arch).log
        )


@pytest.mark.parametrize(
    ("text", "name", "params", "narrowing"),
    [
        (docs.example("writers.md", "Writers", "cpp"), "mine::Leaky", {"slope": 0.01}, 1),
        (docs.example("writers.md", "Narrowing the result", "cpp"), "mine::Gated", {}, 2),
    ],
    ids=["leaky", "gated"],
)
def test_the_guides_writers_compile(tmp_path, text, name, params, narrowing):
    architecture = ARCHITECTURES["sm_90a"]
    (tmp_path / "own.cuh").write_text(text)
    writer = laid_out(distmm.Writer(tmp_path / "own.cuh", name, params, narrowing=narrowing))
    tile = min(writer.among(architecture.tiles(BF16, "writer")))
    log = cache.compiled(writer.build(architecture, BF16, tile), architecture.arch).log
    assert " 0 bytes stack frame" in log


@every_architecture
def test_every_tile_keeps_what_writers_are_promised(architecture):
    """Sides that are multiples of 64, and 16 KiB of shared memory beside the local store's."""
    lines = [
        *(
            f'#include "{h}"'
            for h in ("gemm/kernel.cuh", architecture.header, "writers/local_store.cuh")
        ),
        "using namespace distmm;",
        "template <class E> struct Roomy : LocalStore<E> {",
        "  template <class S> struct CTiles : LocalStore<E>::template CTiles<S> { u8 x[16384]; };",
        "};",
    ]
    for dtype in architecture.dtypes:
        for tile in architecture.tiles(dtype, "writer"):
            assert tile.rows % 64 == tile.cols % 64 == 0
            config = f"Config<{architecture.mainloop(dtype, tile)}, Roomy<bf16>>"
            lines.append(f"static_assert(sizeof({config}::Shared) > 16384);")
    nvrtc.compile_source("roomy", "\n".join(lines), architecture.arch)


SYNCED = ("needs_sync = false", "needs_sync = true")
ENTER = "DISTMM_DEVICE static bool enter(auto&, const Params&) { return true; }"
COLLECT = "DISTMM_DEVICE static void collect(auto&, const Params&) {}"


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([("needs_sync", "syncs")], "lacks static constexpr bool needs_sync"),
        ([("num_peers", "peers")], "lacks static constexpr int num_peers"),
        ([("num_peers = 1", "num_peers = 2")], "must have num_peers = 1"),
        ([("Params", "Arguments")], "lacks the type Params"),
        ([("CTiles", "Tiles")], "lacks template <class Stage> struct CTiles"),
        ([("init", "start")], "lacks init()"),
        ([("write_batched", "write")], "lacks a static write_batched("),
        ([("static void write", "void write")], "lacks a static write_batched("),
        ([("// more", "template <class S> static void send(S);")], "not a static send("),
        ([SYNCED], "lacks a static bool enter("),
        ([SYNCED, ("// more", ENTER)], "lacks a static collect("),
        ([SYNCED, ("// more", ENTER + COLLECT)], "lacks a static leave("),
        ([("// more", "using Stored = float;")], "Stored type other than the result's"),
        ([("negate", "flip")], "lacks negate in its Params"),
        ([("int pitch;", "int pitch; void* extra;")], "a member after pitch"),
        ([("double factor;", "double factor; void* extra;")], "a member after factor"),
        ([("bool negate;", "bool negate[2];")], "must declare negate as a pointer, an integer"),
    ],
)
def test_a_broken_contract_is_named(tmp_path, edits, message):
    text = writers.PLAIN
    for old, new in edits:
        text = text.replace(old, new)
    with pytest.raises(TypeError, match=f"mine::Plain in .*plain.cuh .*{re.escape(message)}"):
        laid_out(plain(tmp_path, text))


def test_the_guide_quotes_the_error_for_a_broken_contract(tmp_path):
    text = writers.PLAIN.replace("num_peers", "peers").replace("Plain", "Leaky")
    header = writers.plain_header(tmp_path, text=text)
    with pytest.raises(TypeError) as caught:
        laid_out(distmm.Writer(header, "mine::Leaky", writers.plain_params(torch.empty(4, 4))))
    quoted = docs.example("writers.md", "The contract", "").strip()
    assert str(caught.value) == quoted.replace("/home/me/leaky.cuh", str(header))


@pytest.mark.parametrize(
    ("line", "message"),
    [("int x = nothing;", "nothing"), ('#include "lost.cuh"', "lost.cuh is neither beside")],
)
def test_a_compile_error_has_the_users_file_and_line(tmp_path, line, message):
    number = writers.PLAIN.splitlines().index("  // more") + 1
    with pytest.raises(distmm.DistmmError, match=rf"plain.cuh\({number}\): .*error.*{message}"):
        laid_out(plain(tmp_path, writers.PLAIN.replace("// more", line)))


def test_a_value_that_doesnt_suit_its_member_is_named(tmp_path):
    writer = plain(tmp_path)
    layout = laid_out(writer)
    params = layout.params_type()
    for kind, message, changes in [
        (TypeError, "'to'. must be an array of torch.float32", {"to": torch.empty(1).half()}),
        (TypeError, "'shifts'. must be an array or None", {"shifts": 3}),
        (TypeError, "'pitch'. must be an integer", {"pitch": 1.5}),
        (TypeError, "'factor'. must be a number", {"factor": None}),
        (ValueError, "'pitch'. is 2147483648, which a C.. int can't", {"pitch": 2**31}),
    ]:
        with pytest.raises(kind, match=message):
            layout.fill(params, None, writer.params | changes)
    with pytest.raises(ValueError, match="bias is given"):
        layout.fill(params, torch.empty(4), writer.params)


@pytest.mark.parametrize(
    ("kind", "message", "arguments"),
    [
        (TypeError, "header must be a path", (3, "W")),
        (ValueError, "header must be a file.*absent", ("absent.cuh", "W")),
        (TypeError, "type_name must be a string", (writers.AMAX_HEADER, int)),
        (ValueError, "type_name is", (writers.AMAX_HEADER, "W; int")),
        (TypeError, "params must map", (writers.AMAX_HEADER, "W", [1])),
    ],
)
def test_bad_arguments(kind, message, arguments):
    with pytest.raises(kind, match=message):
        distmm.Writer(*arguments)


def test_the_cache_key_follows_what_the_header_includes(tmp_path):
    def source():
        architecture = ARCHITECTURES["sm_90a"]
        writer = distmm.Writer(header, "mine::Plain", writers.plain_params(torch.empty(2, 2)))
        tile = architecture.tiles(BF16, "writer")[0]
        return laid_out(writer).build(architecture, BF16, tile).source()

    header = writers.plain_header(tmp_path, 1)
    before = source()
    assert source() == before
    writers.plain_header(tmp_path, 2)
    assert source() != before


def test_where_no_kernel_runs_writers_the_error_says_why(device):
    x = torch.ones(4, 4, device=device)
    reason = "not float32" if HOPPER else "doesn't set takes_writer"
    with pytest.raises(distmm.DistmmError, match=f"{reason}.*Hopper or Blackwell"):
        distmm.matmul(x, x, writer=writers.amax_writer(None))
    with pytest.raises(TypeError, match=r"writer must be a distmm\.Writer"):
        distmm.matmul(x, x, writer="amax_store.cuh")


def test_a_users_kernel_gets_writers_only_if_it_says_so(registry):
    class Sevens:
        def __init__(self, call):
            pass

        def __call__(self, a, b, bias, out):
            out.fill_(7)

    @distmm.register("matmul")
    class Taker(Sevens):
        takes_writer = True

        def __call__(self, a, b, bias, out, params):
            params["amax"].fill_(5)

    distmm.register("matmul", type="cpu")(Sevens)
    x, amax = np.ones((4, 4)), np.zeros(4, np.int32)
    writer = writers.amax_writer(amax)
    assert (distmm.matmul(x, x) == 7).all()
    assert "Sevens declined" in str(distmm.explain(distmm.matmul, x, x, writer=writer))
    distmm.matmul(x, x, writer=writer)
    assert (amax == 5).all()
    for kind, message, params in [
        (ValueError, "must be contiguous", {"amax": amax[::2]}),
        (ValueError, "is on meta", {"amax": torch.empty(1, device="meta")}),
        (TypeError, r"params\['amax'\] must be", {"amax": "text"}),
        (ValueError, "not the name of a C.. member", {"a b": 1}),
        (ValueError, "pass it to matmul", {"bias": None}),
    ]:
        writer.params = params
        with pytest.raises(kind, match=message):
            distmm.matmul(x, x, writer=writer)


def test_the_example_package_registers_through_its_entry_point(tmp_path):
    writers.install(writers.AMAX_PACKAGE, tmp_path)
    program = f"""
import torch, distmm, distmm_amax
from support import data, writers
for dtype in (torch.bfloat16, torch.float32):
    a, b, bias = (data.integers(s, dtype, 0).to("{DEVICE}") for s in ((130, 40), (40, 72), (72,)))
    out, amax = distmm_amax.matmul(a, b, bias=bias, alpha=3)
    exact = 3 * (a.double() @ b.double()) + bias
    assert torch.equal(out, exact.to(dtype)) and torch.equal(amax, writers.block_amax(exact))
    print(distmm.explain(distmm.matmul, a, b, writer=distmm_amax.writer(amax)).kernel.__name__)
"""
    path = os.pathsep.join([str(tmp_path), environment()["PYTHONPATH"]])
    _, output = run([sys.executable, "-c", program], PYTHONPATH=path)
    assert output.split()[-2:] == ["HopperMatmul" if HOPPER else "AmaxByTorch", "AmaxByTorch"]


def test_a_narrowing_shapes_the_result(registry, tmp_path):
    @distmm.register("matmul")
    class Weighted:
        takes_writer = True

        def __init__(self, call):
            self.factor = call.writer.narrowing

        def __call__(self, a, b, bias, out, params):
            out.copy_(writers.narrowed(a @ b + bias, self.factor))

    a, b, bias = (data.integers(s, torch.float32, 0) for s in ((2, 3, 5), (2, 5, 8), (8,)))
    for factor in (2, 4):
        out = distmm.matmul(a, b, bias=bias, writer=writers.narrow_writer(tmp_path, factor))
        data.assert_same(out, writers.narrowed(a @ b + bias, factor))
    with pytest.raises(ValueError, match=r"b has 6 columns.*groups of 4"):
        distmm.matmul(a, b[..., :6], writer=writers.narrow_writer(tmp_path, 4))
    with pytest.raises(ValueError, match="narrowing must be 1, 2 or 4, not 3"):
        writers.narrow_writer(tmp_path, 3)
    with pytest.raises(TypeError, match="needs narrowing=2, but its Writer has 1"):
        laid_out(distmm.Writer(tmp_path / "narrow.cuh", "mine::By2"))


def test_a_narrowing_that_no_tile_suits_is_declined(tmp_path):
    sizes = {"batch": 1, "m": 8, "n": 8, "k": 8, "alpha": 1, "device": None, "has_bias": False}
    code = code_of(writers.narrow_writer(tmp_path, 4))
    call = MatmulCall(**sizes, dtype=FP8, out_dtype=BF16, batch_invariant=False, writer=code)
    tiles = ARCHITECTURES["sm_90a"].tiles(FP8, "writer")
    assert "needs a tile 256 columns wide" in no_tile_for(call, tiles)


def test_the_command_checks_a_writer(tmp_path, capsys):
    command = ["compile", "--arch", "sm_90a", "--out", str(tmp_path / "out"), "--writer"]
    header = str(code_of(writers.narrow_writer(tmp_path, 4)).header)
    assert main([*command, header, "mine::By4", "--operation", "matmul"]) == 0
    assert [x.stem for x in tmp_path.glob("out/*.cubin")] == ["writer-bfloat16-128x256x1"]
    gather = "--operation", "all_gather_matmul", "--ranks", "2"
    assert main([*command, header, "mine::By4", *gather]) == 0
    gathers = [x.stem for x in tmp_path.glob("out/all_gather*.cubin")]
    assert gathers == ["all_gather_writer-bfloat16-128x256x1-2ranks"]
    assert main([*command, header, "mine::By4", "--dtype", "float32"]) == 1
    assert "no kernel takes that --writer" in capsys.readouterr().err
    broken = writers.plain_header(tmp_path, text=writers.PLAIN.replace("num_peers", "peers"))
    assert main([*command, str(broken), "mine::Plain"]) == 1
    assert "lacks static constexpr int num_peers" in capsys.readouterr().err


SM90 = ARCHITECTURES["sm_90a"]
CASES = [(BF16, tile) for tile in SM90.tiles(BF16, "writer")]
CASES += [(FP8, max(SM90.tiles(FP8, "writer")))] * (FP8 in SM90.dtypes)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tile"), CASES, ids=str)
def test_the_example_gives_the_same_with_every_tile(device, force, dtype, tile):
    force(tile=tile)
    a, b = (data.integers(s, dtype, 1).to(device) for s in ((2, 1450, 80), (2, 80, 2184)))
    bias = data.integers((2184,), BF16, 2).to(device)
    scales = {"scale_a": 2.0, "scale_b": 0.25} if dtype == FP8 else {}
    exact = (0.5 if scales else 1) * (a.double() @ b.double()) + bias
    amax = torch.full((2, 23, 35), -1.0, device=device)
    out = distmm.matmul(a, b, bias=bias, writer=writers.amax_writer(amax), strict=True, **scales)
    data.assert_same(out, exact.to(BF16))
    data.assert_same(amax, writers.block_amax(exact))


@pytest.mark.gpu
def test_new_values_compile_nothing_and_an_edit_takes_effect(device, tmp_path, monkeypatch):
    a, b = (data.integers(s, BF16, 3).to(device) for s in ((70, 24), (24, 72)))
    to, shifts = torch.empty(70, 72, device=device), torch.arange(70, device=device).int()
    product = a.float() @ b.float()

    def multiply(offset, **changes):
        header = writers.plain_header(tmp_path, offset)
        params = writers.plain_params(to, **changes)
        distmm.matmul(a, b, writer=distmm.Writer(header, "mine::Plain", params))
        return to

    data.assert_same(multiply(0), product)
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "compile_source", None)
        changed = multiply(0, shifts=shifts, factor=0.5, negate=True)
        data.assert_same(changed, -(product / 2 + shifts[:, None]))
    data.assert_same(multiply(7), product + 7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("factor", "dtype", "out_dtype", "m"),
    [(2, BF16, BF16, 1450), (2, FP8, BF16, 70), (2, BF16, torch.float32, 3), (4, BF16, BF16, 300)],
    ids=str,
)
def test_a_narrow_writer(device, tmp_path, factor, dtype, out_dtype, m):
    a, b = (data.integers(s, dtype, 1).to(device) for s in ((2, m, 80), (2, 80, 2188)))
    bias = data.integers((2188,), BF16, 2).to(device)
    writer = writers.narrow_writer(tmp_path, factor)
    out = distmm.matmul(a, b, alpha=2, bias=bias, out_dtype=out_dtype, writer=writer, strict=True)
    exact = writers.narrowed(2 * (a.double() @ b.double()) + bias, factor)
    data.assert_same(out, exact.to(out_dtype))
