"""The gate's child process: compares an architecture's matmul with cuBLAS, tile by tile.

python -m distmm.kernels.self_check distmm.kernels.arch.sm100:Blackwell 0
"""

import itertools
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distmm.errors import DistmmError
from distmm.jit import cache, driver
from distmm.jit.build import Build
from distmm.kernels.arch import gate
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import MatmulCall, dtype_name
from distmm.kernels.local_writer import built_in
from distmm.kernels.store import FusedMatmul, matmul_build
from distmm.kernels.tile import Tile
from distmm.splits import ceil_div

# It surrounds each launch with that label, and waits for it.
Guard = Callable[[str], AbstractContextManager[None]]

OUT_DTYPE = torch.bfloat16
# Enough for each block to use its first accumulator again.
TILES_A_BLOCK = 3
# With those, it takes the deepest pipeline round more than once. The last k-block is ragged.
K_BYTES = 9 * 128 - 16
_LINES = ("rows", "columns")
_EPILOGUES: list[dict[str, Any]] = [
    {"activation": "swiglu", "keeps_input": True},
    {"activation": "relu", "keeps_input": False, "accumulate": True},
]


class KernelError(DistmmError):
    """The kernel is at fault, not the check."""


class Case(NamedTuple):
    dtype: torch.dtype
    tile: Tile
    epilogues: bool = False  # it checks an activation and `accumulate`, not the plain product

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} on {self.tile.name} tiles"

    def builds(self, architecture: Architecture) -> list[Build]:
        options = _EPILOGUES if self.epilogues else [{}]
        writers = [built_in(OUT_DTYPE, bool(self.tile.down), *x.values()) for x in options]
        return [matmul_build(architecture, self.dtype, OUT_DTYPE, self.tile, x) for x in writers]


def cases(architecture: Architecture) -> list[Case]:
    """Every tile of the first dtype, and one tile of each cluster size in the others.

    The epilogues get one tile of each cluster size too.
    """
    first, *others = architecture.dtypes
    found = [Case(first, tile) for tile in architecture.tiles(first, "matmul")]
    for dtype in others:
        by_cluster = {tile.cluster: tile for tile in reversed(architecture.tiles(dtype, "matmul"))}
        found += [Case(dtype, tile) for tile in by_cluster.values()]
    whole = [
        x for x in reversed(architecture.tiles(first, "matmul")) if x.cols >= 128 and not x.down
    ]
    return found + [Case(first, x, True) for x in {tile.cluster: tile for tile in whole}.values()]


class Checker:
    def __init__(self, architecture: Any, gpu: driver.Gpu, memory: Any, guard: Guard) -> None:
        self._architecture, self._gpu, self._memory, self._guard = architecture, gpu, memory, guard
        self._generator = torch.Generator(memory)
        self._first_bits: dict[torch.dtype, Tensor] = {}

    def check(self, case: Case) -> None:
        if case.epilogues:
            return self._check_epilogues(case)
        self._check_integers(case)
        self._check_bits_ignore_the_tile(case)

    def _integers(self, tile: Tile, k: int) -> tuple[Tensor, Tensor]:
        """fp32 holds every sum of their product exactly."""
        m, n = tile.rows * tile.cluster * 2 - 7, tile.cols - 8
        batch = ceil_div(TILES_A_BLOCK * self._gpu.sm_count, 2 * tile.cluster)
        self._generator.manual_seed(0)
        a, b = (
            torch.empty(shape, device=self._memory).random_(-3, 4, generator=self._generator)
            for shape in ((batch, m, k), (k, n))
        )
        return a, b

    def _check_integers(self, case: Case) -> None:
        dtype = case.dtype
        a, b = self._integers(case.tile, K_BYTES // dtype.itemsize)
        expected = (a @ b).to(OUT_DTYPE)
        layouts = list(itertools.product((False, True), repeat=2))
        for a_by_columns, b_by_columns in layouts if dtype.itemsize > 1 else [(False, True)]:
            label = f"{case}, a by {_LINES[a_by_columns]}, b by {_LINES[b_by_columns]}"
            operands = _stored(a, dtype, a_by_columns), _stored(b, dtype, b_by_columns)
            if wrong := int((self._multiply(case, label, *operands) != expected).sum()):
                raise KernelError(f"{label}: {wrong} of {expected.numel()} differ from cuBLAS's")

    def _check_bits_ignore_the_tile(self, case: Case) -> None:
        """`batch_invariant` relies on it. Sums that cancel show the order in which they round."""
        self._generator.manual_seed(1)
        a, b = torch.randn(2, 136, 64, generator=self._generator, device=self._memory) ** 3
        a, b = torch.cat([a, -a], 1).to(case.dtype), torch.cat([b, b], 1).to(case.dtype)
        label = f"{case}, sums that cancel"
        result = self._multiply(case, label, a, b.mT)
        if not torch.equal(result, self._first_bits.setdefault(case.dtype, result)):
            raise KernelError(f"{label}: the bits differ from another tile's")

    def _check_epilogues(self, case: Case) -> None:
        """The gated activation keeps its input, and then a ReLU is added to that."""
        a, b = self._integers(case.tile, 72)
        product, (gated, adding) = a @ b, _EPILOGUES
        a, b = _stored(a, case.dtype, False), _stored(b, case.dtype, True)
        gate, up = product.tensor_split(2, -1)
        kept = torch.full_like(product, torch.nan, dtype=OUT_DTYPE)
        out = torch.full_like(gate, torch.nan, dtype=OUT_DTYPE).contiguous()
        self._launch(case, label := f"{case}, SwiGLU", a, b, out, gated, kept=kept)
        expected, step = torch.nn.functional.silu(gate) * up, torch.finfo(OUT_DTYPE).eps
        if not (out.float().allclose(expected, step, 1e-30) and kept.equal(product.to(OUT_DTYPE))):
            raise KernelError(f"{label}: the result differs from torch's")
        expected = (kept + product.relu()).to(OUT_DTYPE)
        self._launch(case, label := f"{case}, accumulate", a, b, kept, adding)
        if not kept.equal(expected):
            raise KernelError(f"{label}: the result differs from torch's")

    def _multiply(self, case: Case, label: str, a: Tensor, b: Tensor) -> Tensor:
        out = torch.full((*a.shape[:-1], b.shape[-1]), torch.nan, dtype=OUT_DTYPE, device=a.device)
        one = torch.ones(1, device=a.device).as_strided((1, 1), (0, 0))
        scales = {"scale_a": one, "scale_b": one} if case.dtype.itemsize == 1 else {}
        self._launch(case, label, a, b, out, {}, **scales)
        return out

    def _launch(
        self, case: Case, label: str, a: Tensor, b: Tensor, out: Tensor, options: Any, **named: Any
    ) -> None:
        call = MatmulCall(
            device=torch.device("cuda", self._gpu.index),
            batch=len(a) if a.ndim == 3 else 1,
            m=a.shape[-2],
            n=b.shape[-1],
            k=a.shape[-1],
            dtype=case.dtype,
            out_dtype=OUT_DTYPE,
            alpha=1.0,
            has_bias=False,
            batch_invariant=False,
            **options,
        )
        checked: Any = type("Checked", (FusedMatmul,), {"architecture": self._architecture})
        kernel = checked.forcing(tile=case.tile)(call)
        with self._guard(label):
            kernel(a, b.tensor_split(2, -1) if call.gated else b, None, out, **named)


def _stored(matrix: Tensor, dtype: torch.dtype, by_columns: bool) -> Tensor:
    """A copy that TMA can address, so that the kernel gets this very layout."""
    if by_columns:
        return _stored(matrix.mT, dtype, False).mT
    cols = matrix.shape[-1]
    padded = torch.nn.functional.pad(matrix, (0, -cols % 16)).contiguous()
    return padded.to(dtype)[..., :cols]


def main(name: str, index: int) -> int:
    name = name.replace("sm100.family:", "arch.sm100:")  # as released error messages give it
    architecture: gate.GatedArchitecture = pkgutil.resolve_name(name)()
    torch.cuda.set_device(index)
    gpu = driver.gpu(index)
    print(architecture.name, f"on {gpu.model}, driver {driver.version()}, torch", torch.__version__)
    builds = [build for case in cases(architecture) for build in case.builds(architecture)]
    list(cache.compile_all(builds, gpu.arch))
    # The default action ends the process even inside a call to the driver.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)

    @contextmanager
    def guard(label: str) -> Iterator[None]:
        print(label, flush=True)
        torch.cuda.synchronize()
        yield
        signal.alarm(architecture.launch_seconds)
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise KernelError(f"{label}: {str(error).splitlines()[0]}") from None
        finally:
            signal.alarm(0)

    checker = Checker(architecture, gpu, torch.device("cuda", index), guard)
    try:
        for case in cases(architecture):
            checker.check(case)
    except KernelError as error:
        print(error, flush=True)
        gate.remember(architecture, gpu, str(error))
        return gate.KERNEL_FAILED
    print("passed")
    gate.remember(architecture, gpu, None)
    return 0


if __name__ == "__main__":
    status = main(sys.argv[1], int(sys.argv[2]))
    sys.stdout.flush()
    os._exit(status)  # after a fault, freeing the GPU's memory may abort and hide the status
