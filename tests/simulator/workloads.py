"""Calls of the product's kernel classes on small integers, whose sums fp32 holds exactly."""

import ctypes
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pytest
import torch

from distmm.comm.control import Control, Queues
from distmm.comm.device_link import DeviceLink
from distmm.comm.group import Group
from distmm.kernels.call import MatmulCall, ReduceScatterCall
from distmm.kernels.queues import queue_pool
from distmm.kernels.slots import SlotLayout
from distmm.kernels.tile import Tile
from distmm.registry import Device, select
from distmm.splits import chunk_counts, round_up
from distmm.testing.fabric import Pool

from .compiler import Compiler
from .machine import Held, Machine

Tensor = torch.Tensor

SMALL, PAIRED = Tile(64, 64, 1), Tile(128, 256, 2)
TRIMMED = Tile(64, 64, 1, down=1)
# In place of a tile: the portable kernel.
PORTABLE = None
_UNTOUCHED = 12288


def kernel_class(
    compiler: Compiler, operation: str, tile: Tile | None, steps: int = 0, packets: bool = False
) -> Any:
    """The class for the compiler's architecture with this tile, or else the portable one."""
    device = Device("gpu", "cuda", compiler.architecture.arch if tile else "")
    return select(operation, device).forcing(tile, steps, packets)


def integers(rng: random.Random, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return torch.randint(-3, 4, shape, generator=generator, dtype=torch.float64)


def stored(matrix: Tensor, dtype: torch.dtype, by_columns: bool) -> Tensor:
    """A copy that TMA can address, with NaN after each line."""
    if by_columns:
        return stored(matrix.mT, dtype, False).mT
    *outer, cols = matrix.shape
    lines = torch.full((*outer, round_up(cols + 1, 16 // min(dtype.itemsize, 2))), torch.nan).to(
        dtype
    )
    return lines[..., :cols].copy_(matrix)


class Output:
    """A result inside a larger tensor, whose other elements must keep their value."""

    def __init__(self, expected: Tensor, dtype: torch.dtype, aligned: bool = True) -> None:
        batch, m, n = expected.shape
        pitch = round_up(n + 1, 8) if aligned else n + 3
        untouched = min(_UNTOUCHED, torch.finfo(dtype).max)
        self._whole = torch.full((batch, m + 1, pitch), untouched, dtype=dtype)
        self._place = (slice(None), slice(m), slice(n) if aligned else slice(1, n + 1))
        self._expected = self._whole.clone()
        self._expected[self._place] = expected.to(dtype)
        self.tensor = self._whole[self._place]

    def check(self) -> None:
        torch.testing.assert_close(self._whole, self._expected, rtol=0, atol=0, equal_nan=True)

    def check_is_right_or_nan(self) -> None:
        self._expected[self._place][self.tensor.isnan()] = torch.nan
        self.check()

    def check_is_nan(self) -> None:
        self._expected[self._place] = torch.nan
        self.check()


@dataclass(frozen=True)
class Product:
    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype = torch.bfloat16
    alpha: float = 1
    bias: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.m, self.n

    def call_fields(self, rank: int, k: int) -> dict[str, Any]:
        return {
            **{"device": torch.device("cuda", rank), "batch": self.batch, "m": self.m},
            **{"n": self.n, "k": k, "dtype": self.dtype, "out_dtype": self.out_dtype},
            **{"alpha": self.alpha, "has_bias": self.bias, "batch_invariant": False},
        }

    def operands(self, rng: random.Random, k: int) -> tuple[Tensor, Tensor]:
        """In float64. Half the time one `b` serves all batches."""
        b_batch = (self.batch,) * rng.randrange(2)
        return integers(rng, self.batch, self.m, k), integers(rng, *b_batch, k, self.n)

    def scales(self, rng: random.Random) -> dict[str, Tensor]:
        """For 8-bit operands: each repeats, or not, along the batch and along its own side."""

        def draw(side: int) -> Tensor:
            sizes = (rng.choice((1, self.batch)), rng.choice((1, side, side)))
            return (integers(rng, *sizes) + 0.5).float().expand(self.batch, side)

        if self.dtype.itemsize > 1:
            return {}
        return {"scale_a": draw(self.m)[:, :, None], "scale_b": draw(self.n)[:, None, :]}


def check_is_zero(address: int, nbytes: int) -> None:
    assert ctypes.string_at(address, nbytes).count(0) == nbytes, (
        "the next launch would find it used"
    )


def check_matmul(
    compiler: Compiler,
    product: Product,
    tile: Tile,
    seed: int,
    sms: int = 2,
    by_columns: tuple[bool, bool] = (False, True),
    aligned: bool = True,
    held: Held | None = None,
) -> None:
    rng = random.Random(seed)
    a, b = product.operands(rng, product.k)
    bias = integers(rng, product.n) * product.bias
    scales = product.scales(rng)
    exact = math.prod(scales.values(), start=product.alpha * (a @ b))
    out = Output(exact + bias, product.out_dtype, aligned)
    with Machine(compiler, seed, [sms], eager=True) as machine:
        machine.current.held = held
        kernel_class(compiler, "matmul", tile)(MatmulCall(**product.call_fields(0, product.k)))(
            stored(a, product.dtype, by_columns[0]),
            stored(b, product.dtype, by_columns[1]),
            bias.to(product.out_dtype) if product.bias else None,
            out.tensor,
            **scales,
        )
        out.check()
        check_is_zero(queue_pool(machine.current).address_for(1), ctypes.sizeof(Queues))


@dataclass(frozen=True)
class Scatter:
    product: Product
    axis: int
    counts: tuple[int, ...] = ()  # by default, torch.chunk's
    average: bool = False
    wire_dtype: torch.dtype = torch.bfloat16
    ks: tuple[int, ...] = ()  # if the ranks' differ


class Ranks(Machine):
    """A group on simulated GPUs. Rank r runs the fused kernel with `kernels[r]`, or PORTABLE."""

    def __init__(
        self,
        compiler: Compiler,
        seed: int,
        kernels: Sequence[Tile | None],
        sms: Sequence[int],
        timeout: float = 600,
    ) -> None:
        super().__init__(compiler, seed, sms)
        self.rng = random.Random(seed)
        self._kernels, self._timeout = kernels, timeout

    def __enter__(self) -> "Ranks":
        super().__enter__()
        self.pool = Pool(self, [self] * len(self.gpus), None)
        self.links = [
            DeviceLink(fabric, self._timeout, gpu, gpu.sm_count)
            for fabric, gpu in zip(self.pool.fabrics, self.gpus, strict=True)
        ]
        self.groups = [
            Group(SimpleNamespace(rank=link.rank, size=link.size, link=link, unlinked=None))
            for link in self.links
        ]
        return self

    def kernel(self, call: Any, steps: int = 0, packets: bool = False) -> Any:
        tile = self._kernels[call.group.rank]
        return kernel_class(self._compiler, call.operation, tile, steps, packets)

    def reserve(self, *scatters: Scatter) -> None:
        """Grow the workspace now, so that no later call waits for the GPUs."""
        for scatter in scatters:
            call = self.call(scatter, 0)
            self.links[0].reserve(call.signature, SlotLayout.for_call(call, 1).need)

    def queue(self, scatter: Scatter, ranks: Sequence[int] | None = None) -> list[Output]:
        """Make the call on those ranks; by default, on all."""
        product, rng = scatter.product, self.rng
        calls = [self.call(scatter, rank) for rank in range(len(self.gpus))]
        operands = [product.operands(rng, call.k) for call in calls]
        bias = integers(rng, product.n) * product.bias
        scales = [product.scales(rng) for _ in calls]
        partials = [
            math.prod(own.values(), start=product.alpha * (a @ b)).to(scatter.wire_dtype).double()
            for own, (a, b) in zip(scales, operands, strict=True)
        ]
        total = sum(partials) / (len(calls) if scatter.average else 1) + bias
        outputs = []
        for rank in range(len(calls)) if ranks is None else ranks:
            call = calls[rank]
            outputs.append(Output(call.shard(total, rank), product.out_dtype, rng.random() < 0.7))
            self.kernel(call)(call)(
                *(stored(x, product.dtype, rng.random() < 0.5) for x in operands[rank]),
                bias.to(product.out_dtype) if product.bias else None,
                outputs[-1].tensor,
                **scales[rank],
            )
        return outputs

    def check(self, *scatters: Scatter) -> None:
        """Queue all the calls, run them, and check every result."""
        self.reserve(*scatters)
        outputs = [output for scatter in scatters for output in self.queue(scatter)]
        self.synchronize()
        for link in self.links:
            link.synchronize()
        for output in outputs:
            output.check()
        workspace = self.pool.workspaces[-1]
        for view in workspace.views:
            check_is_zero(
                view + workspace.capacity.packets_offset, 2 * workspace.capacity.packet_bytes
            )
        for control in self.pool.controls:
            check_is_zero(
                control + Control.homes.offset, ctypes.sizeof(Control) - Control.homes.offset
            )

    def call(self, scatter: Scatter, rank: int) -> ReduceScatterCall:
        product, size = scatter.product, len(self.gpus)
        counts = scatter.counts or chunk_counts(product.shape[scatter.axis], size)
        return ReduceScatterCall(
            **product.call_fields(rank, scatter.ks[rank] if scatter.ks else product.k),
            group=self.groups[rank],
            axis=scatter.axis,
            counts=counts,
            average=scatter.average,
            wire_dtype=scatter.wire_dtype,
            network_dtype=torch.float32,
            signature=f"shape={product.shape}; axis={scatter.axis}; counts={counts}",
        )


def expect(group, ranks, outputs, error, match):
    """Those ranks raise that error, and those outputs are all NaN."""
    group.synchronize()
    for rank in ranks:
        with pytest.raises(error, match=match):
            group.links[rank].synchronize()
    for output in outputs:
        output.check_is_nan()
