"""`moe` as a whole layer: alone, on one rank of 8, in training, and over a slow link."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import distmm
from distmm.bench import experts, graphs
from distmm.bench.accuracy import require_agreement
from distmm.bench.experts import Layer
from distmm.bench.mirror import RANKS
from distmm.bench.shapes import SHAPES
from distmm.bench.slow_link import TensorMemory
from distmm.bench.timing import Case, Row, Setup, gpu_clock, interleave
from distmm.comm.communicator import Settings
from distmm.comm.group import communicator
from distmm.jit import driver
from distmm.kernels.call import FP8, dtype_name
from distmm.kernels.fallback.arithmetic import spread
from distmm.kernels.slots import CELL_BYTES
from distmm.ops.moe import Exchanging
from distmm.splits import round_up
from distmm.testing.mirrors import mirror_on

TOP_K = 8
_ALONE, _MIRRORED, _TORCH = "moe", f"on mirror({RANKS})", "torch's layer"
_TRAINING_ROWS = (256, 1024)
# The wider an expert is, the longer its matmuls take beside its tokens' transfer.
_OVER_PCIE = [(Layer(f"I = {inner}", 16, 2048, inner), 1024) for inner in (23040, 11520, 5760)]
_TIMEOUT = 20.0


def cases(setup: Setup) -> list[Case]:
    layers = experts.chosen_layers(setup)
    return [partial(_forward, setup, *x, *kind) for kind in experts.KINDS for x in layers]


def training_cases(setup: Setup) -> list[Case]:
    layers = experts.chosen_layers(setup)
    layers = [x for x in layers if setup.shapes is not SHAPES or x[1] in _TRAINING_ROWS]
    return [partial(_training, setup, *x, routing) for routing in experts.ROUTINGS for x in layers]


def link_cases(setup: Setup) -> list[Case]:
    layers = experts.chosen_layers(setup)
    layers = _OVER_PCIE if layers and setup.shapes is SHAPES else layers
    return [partial(_over_pcie, setup, *x) for x in layers]


def _tokens(device: torch.device, layer: Layer, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ids = picks.view(-1, TOP_K).to(device)
    weights = torch.rand(ids.shape, device=device).softmax(1)
    return graphs.random(device, len(ids), layer.hidden), ids, weights


def _spread(layer: Layer, tokens: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each pick goes to the same expert of any rank, which on a mirror changes no result."""
    x, ids, weights = tokens
    return x, ids + layer.experts * torch.randint_like(ids, RANKS), weights


def _ours(tokens: Any, pair: Any, **named: Any) -> Any:
    (w_in, scale_in), (w_out, scale_out) = pair
    if scale_in is not None:
        named |= {"scale_in": scale_in.mT, "scale_out": scale_out.mT}
    x, ids, weights = tokens
    return distmm.moe(x, ids, weights, w_in.mT, w_out.mT, **named)


def outputs_by_expert(x: Tensor, ids: Tensor, w_in: Tensor, w_out: Tensor) -> tuple[Tensor, Tensor]:
    """torch's row for each pick, sorted by expert, and which pick each is.

    The rows of ids past the last expert's come last, and may hold anything.
    """
    keys, order = ids.flatten().sort()
    ends = torch.arange(len(w_in), device=x.device)
    offsets = torch.searchsorted(keys, ends, right=True, out_int32=True)
    rows = x.index_select(0, order // ids.shape[1])
    gate, up = torch._grouped_mm(rows, w_in.mT, offsets).chunk(2, 1)
    return torch._grouped_mm(torch.nn.functional.silu(gate) * up, w_out.mT, offsets), order


def _torchs(tokens: Any, pair: Any) -> Any:
    (x, ids, weights), ((w_in, _), (w_out, _)) = tokens, pair
    rows, order = outputs_by_expert(x, ids, w_in, w_out)
    slots = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, -1)
    return torch.bmm(weights.to(x.dtype)[:, None], slots)[:, 0]


def _expected(tokens: Any, pair: Any) -> Any:
    """torch's layer, on the weights that any FP8 stands for."""
    plain = [(w if scales is None else _widened(w, scales), None) for w, scales in pair]
    return _torchs(tokens, plain).float()


def _check(result: Tensor, expected: Tensor, dtype: torch.dtype, what: str) -> None:
    most = 0.1 if dtype == FP8 else 0.02
    if not (result - expected).norm() <= most * expected.norm():
        raise distmm.DistmmError(f"{what} is wrong; it is not timed")


def _widened(weights: Tensor, scales: Tensor) -> Tensor:
    _, rows, cols = weights.shape
    return weights.to(graphs.DTYPE).mul_(spread(spread(scales.to(graphs.DTYPE), 1, rows), 2, cols))


def _forward(setup: Setup, layer: Layer, mean: int, dtype: torch.dtype, routing: str) -> Row:
    device, case = setup.group.device, f"{layer.name}, {mean} rows"
    picks = experts.random_picks(layer.experts, layer.experts * mean, routing)
    tokens, turns = _tokens(device, layer, picks), experts.rotation(device, layer, dtype, mean)
    outs = [torch.full_like(tokens[0], torch.nan) for _ in range(2)]
    expected = _expected(tokens, turns[-1])
    matmuls, skipped = experts.pairs(device, layer, picks, dtype, ["DeepGEMM"])
    with distmm.testing.mirror(RANKS, device=device) as group:
        ways: dict[str, graphs.Way] = {
            _ALONE: partial(_ours, tokens, out=outs[0]),
            _MIRRORED: partial(_ours, _spread(layer, tokens), out=outs[1], group=group),
            **{name: partial(experts.both, pair) for name, pair in matmuls.items()},
            **({} if dtype == FP8 else {_TORCH: partial(_torchs, tokens)}),
        }
        captured = graphs.capture(device, ways, turns)
        for name, out in zip(ways, outs, strict=False):
            out.fill_(torch.nan)
            captured[name].replay()
        _check(outs[0], expected, dtype, f"moe on {case}")
        require_agreement(outs[1], outs[0], f"moe {_MIRRORED} on {case}")
        times = graphs.replay_times(setup, captured, len(turns))
        group.synchronize()
    medians = {name: time.median for name, time in times.items()}
    ratios = {"mirror over alone": medians[_MIRRORED] / medians[_ALONE]}
    for name in matmuls:
        ratios["alone over its matmuls"] = medians[_ALONE] / medians[name]
        ratios["mirror over its matmuls"] = medians[_MIRRORED] / medians[name]
    if _TORCH in times:
        ratios["speed-up"] = medians[_TORCH] / medians[_ALONE]
    table = f"moe in {dtype_name(dtype)}, {routing} routing"
    return Row(table, case, times, ratios, f"{mean} rows", skipped)


def _training(setup: Setup, layer: Layer, mean: int, routing: str) -> Row:
    """Each expert gets a multiple of 8 rows, which torch's backward pass may need."""
    device, case = setup.group.device, f"{layer.name}, {mean} rows"
    picks = experts.random_picks(layer.experts, layer.experts * mean // 8, routing).repeat(8)
    x, ids, weights = _tokens(device, layer, picks[torch.randperm(len(picks))])
    arriving, turns = torch.randn_like(x), experts.rotation(device, layer, graphs.DTYPE, mean)

    def step(function: Any, pair: Any) -> Any:
        leaves = [y.detach().requires_grad_() for y in (x, weights, pair[0][0], pair[1][0])]
        result = function((leaves[0], ids, leaves[1]), [(w, None) for w in leaves[2:]])
        return torch.autograd.grad(result, leaves, arriving)

    ways: dict[str, graphs.Way] = {_ALONE: partial(step, _ours), _TORCH: partial(step, _torchs)}
    found: list[Any] = [way(turns[0]) for way in ways.values()]
    for ours, theirs in zip(*found, strict=True):
        if not (ours - theirs).norm() <= 0.03 * theirs.norm():
            raise distmm.DistmmError(f"a gradient of moe on {case} is wrong; it is not timed")
    del found, ours, theirs
    times = graphs.replay_times(setup, graphs.capture(device, ways, turns), len(turns))
    ratios = {"speed-up": times[_TORCH].median / times[_ALONE].median}
    return Row(f"moe forward and backward, {routing} routing", case, times, ratios, f"{mean} rows")


def _over_pcie(setup: Setup, layer: Layer, mean: int) -> Row:
    """A mirror whose peers' workspaces are a copy in pinned host memory.

    Pulled tokens and returned outputs cross PCIe. Pushed tokens don't, so their time is added.
    """
    device, case = setup.group.device, f"{layer.name}, {mean} rows"
    picks = experts.random_picks(layer.experts, layer.experts * mean, "random")
    x, ids, _ = tokens = _spread(layer, _tokens(device, layer, picks))
    gpu, pair = driver.gpu(device.index), experts.rotation(device, layer, graphs.DTYPE, mean)[0]
    near, far = (TensorMemory(gpu, pinned) for pinned in (False, True))
    with (
        distmm.testing.mirror(RANKS, device=device) as free,
        mirror_on(gpu, RANKS, _TIMEOUT, Settings(), near) as slow,
    ):
        calls = {"free link": free, "PCIe": slow}
        ways = {name: partial(_ours, tokens, pair, group=group) for name, group in calls.items()}
        expected, fabric = ways["PCIe"](), communicator(slow).link.fabric  # type: ignore[union-attr]
        own, copy = fabric.workspace.views[0], far.allocate(fabric.workspace.nbytes)
        fabric.workspace = replace(fabric.workspace, views=[own] + [copy] * (RANKS - 1))
        # The first buffer takes the outputs, and the second has the tokens.
        flag_bytes, buffer_bytes, _ = fabric.workspace.capacity
        buffers = [near.tensors[own][flag_bytes:], far.tensors[copy][flag_bytes:]]
        buffers[1].copy_(buffers[0])[:buffer_bytes] = 0
        buffers[0].zero_()
        ways["PCIe"]()
        slow.synchronize()
        _check_slots(buffers, tokens, expected, case)

        given = Exchanging.bound((*tokens, pair[0][0].mT, pair[1][0].mT, slow), {})
        _, (spec,) = Exchanging.check(given).specify(slow)
        ranks, early = ids // layer.experts, ids % layer.experts < spec.kernel.pushed_experts(spec)
        takers = ranks[..., None] == torch.arange(1, RANKS, device=device)
        sent, pushed = (int(y.any(1).sum()) for y in (takers, takers & early[..., None]))
        returned = int(takers.sum())
        rows = x.new_empty(sent + returned, layer.hidden)
        landed = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True)
        transfer = {"transfer": lambda: landed.copy_(rows, non_blocking=True)}
        times = interleave(ways | transfer, setup.rounds, gpu_clock())
    matmuls, ours, wire = (time.median for time in times.values())
    ours += wire * pushed / len(rows)
    ratios = {"wire over free": wire / matmuls}
    ratios["hidden"] = (matmuls + wire - ours) / min(matmuls, wire)
    details = {"rows pushed": pushed, "rows pulled": sent - pushed, "rows returned": returned}
    return Row(f"moe: one rank of {RANKS}, over PCIe", case, times, ratios, details=details)


def _check_slots(buffers: list[Tensor], tokens: Any, expected: Tensor, case: str) -> None:
    """Each output has landed in one of the two, whose other slots are zeros."""
    (_, ids, weights), hidden = tokens, expected.shape[1]
    pitch = round_up(hidden, CELL_BYTES // expected.itemsize)
    near, far = (x.view(expected.dtype)[: ids.numel() * pitch].to(ids.device) for x in buffers)
    slots = (near + far).view(*ids.shape, pitch)[..., :hidden]
    require_agreement(expected, (slots * weights[..., None]).sum(1), f"moe over PCIe on {case}")
