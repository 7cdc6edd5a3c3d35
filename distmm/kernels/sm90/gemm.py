"""The host's side of csrc/gemm/kernel.cuh: its build, its operands and its grid."""

from ctypes import c_float, c_int, c_uint8
from functools import cache
from typing import Any

import torch

from distmm.jit import nvrtc, tensor_map
from distmm.jit.build import Build, Struct
from distmm.jit.driver import Gpu
from distmm.jit.launch import Launch
from distmm.jit.tensor_map import ALIGNMENT, TensorMap
from distmm.kernels.call import MatmulCall
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.sm90.tiles import Tile
from distmm.splits import round_up

Tensor = torch.Tensor

PANEL_SIDE = 64
# Descriptors are kept by address, since torch's allocator hands out the same few again and again.
KEPT_MAPS = 256


class Layout(Struct):
    cpp = "TensorLoader::Layout"
    _fields_ = (("transposed", c_int), ("batched", c_int), ("lines", c_int))


class TensorLoader(Struct):
    cpp = "TensorLoader"
    _fields_ = (
        ("a_map", TensorMap),
        ("b_map", TensorMap),
        ("a", Layout),
        ("b", Layout),
        ("_padding", c_uint8 * 104),
    )


class Shape(Struct):
    cpp = "Shape"
    _fields_ = (("batch", c_int), ("m", c_int), ("n", c_int), ("k", c_int))


class Problem(Struct):
    cpp = "Problem"
    _fields_ = (("shape", Shape), ("alpha", c_float))


@cache
def c_tma_ops(peers: int) -> type[Struct]:
    members = {"cpp": f"CTmaOps<{peers}>", "_fields_": (("maps", TensorMap * peers),)}
    return type(f"CTmaOps{peers}", (Struct,), members)


def gemm_build(
    name: str,
    dtype: torch.dtype,
    tile: Tile,
    header: str,
    writer: str,
    peers: int,
    order: type[Struct],
    params: type[Struct],
) -> Build:
    """Joins the kernel to a writer: the only place where they meet."""
    shape = f"TileShape<{tile.rows}, {tile.cols}, {tile.cluster}>"
    return Build(
        name=name,
        includes=("gemm/kernel.cuh", "gemm/mainloop_sm90.cuh", header),
        prelude=f"using Chosen = Config<MainloopSm90<{CPP_TYPES[dtype]}, {shape}>, {writer}>;",
        entry="matmul_kernel<Chosen>",
        parameters=(TensorLoader, c_tma_ops(peers), Problem, order, params),
        threads="Chosen::threads",
        shared_bytes="sizeof(Chosen::Shared)",
        cluster=tile.cluster,
    )


def declines(call: MatmulCall) -> str | None:
    if call.dtype not in (torch.bfloat16, torch.float16):
        return f"it multiplies bfloat16 and float16, not {str(call.dtype).removeprefix('torch.')}"
    return nvrtc.missing()


def padded_like(tensor: Tensor) -> Tensor:
    """An uninitialised tensor of that shape whose rows TMA can address."""
    *outer, cols = tensor.shape
    return tensor.new_empty(*outer, round_up(cols, ALIGNMENT // tensor.itemsize))[..., :cols]


def tma_strides(matrix: Tensor) -> tuple[int, int] | None:
    """The row and batch strides in bytes, if TMA can address the tensor as it lies."""
    size = matrix.itemsize
    batches, rows, cols = matrix.shape if matrix.ndim == 3 else (1, *matrix.shape)
    row_bytes = matrix.stride(-2) * size if rows > 1 else round_up(cols * size, ALIGNMENT)
    batch_bytes = (matrix.stride(0) * size if batches > 1 else 0) or row_bytes
    if (cols > 1 and matrix.stride(-1) != 1) or row_bytes < cols * size:
        return None
    if (matrix.data_ptr() | row_bytes | batch_bytes) % ALIGNMENT:
        return None
    return row_bytes, batch_bytes


class Operand:
    """Describes `a` or `b` to the loader, through a copy where TMA can't address it."""

    def __init__(self, k_last: bool, lines: int, needed_lines: int) -> None:
        self._k_last = k_last
        self._lines = lines
        self._needed_lines = needed_lines
        self._maps: dict[tuple[int, tuple[int, ...]], tuple[Any, Layout, None]] = {}

    def describe(self, tensor: Tensor) -> tuple[Any, Layout, Tensor | None]:
        """The descriptor, the layout, and a copy that must live until the launch is queued."""
        key = (tensor.data_ptr(), tensor.stride())
        if found := self._maps.get(key):
            return found
        k_last = tensor if self._k_last else tensor.mT
        if k_last.ndim == 3 and k_last.stride(0) == 0:
            k_last = k_last[0]
        if k_last.shape[-1] == 0:
            zeros = k_last.new_zeros(k_last.shape[-2], ALIGNMENT // tensor.itemsize)[:, :1]
            return (*self._encode(zeros, False), zeros)
        for matrix, transposed in ((k_last, False), (k_last.mT, True)):
            if tma_strides(matrix):
                if len(self._maps) >= KEPT_MAPS:
                    self._maps.clear()
                found = self._maps[key] = (*self._encode(matrix, transposed), None)
                return found
        transposed = k_last.stride(-2) < k_last.stride(-1)
        matrix = k_last.mT if transposed else k_last
        copy = padded_like(matrix).copy_(matrix)
        return (*self._encode(copy, transposed), copy)

    def _encode(self, matrix: Tensor, transposed: bool) -> tuple[Any, Layout]:
        strides = tma_strides(matrix)
        assert strides is not None
        batches = len(matrix) if matrix.ndim == 3 else 1
        sizes = (matrix.shape[-1], matrix.shape[-2], batches)
        lines = self._lines if transposed else self._needed_lines
        box_lines = PANEL_SIDE if transposed else lines
        encoded = tensor_map.encode(matrix.data_ptr(), matrix.itemsize, sizes, strides, box_lines)
        return encoded, Layout(transposed, batches > 1, lines)


class Gemm:
    """One tile shape's launch for one call."""

    def __init__(
        self,
        gpu: Gpu,
        call: MatmulCall,
        tile: Tile,
        sms: int,
        build: Build,
        order: Struct,
        params: Struct,
    ) -> None:
        self.blocks = min(tile.units(*call.shape), sms // tile.cluster) * tile.cluster
        self.c_tma_ops = build.parameters[1]()
        self._loader = TensorLoader()
        self._a = Operand(True, tile.rows, min(tile.rows, call.m))
        self._b = Operand(False, tile.cols // tile.cluster, tile.cols // tile.cluster)
        problem = Problem(Shape(*call.shape, max(call.k, 1)), call.alpha)
        self.launch = Launch(gpu, build, self._loader, self.c_tma_ops, problem, order, params)

    def load_from(self, a: Tensor, b: Tensor) -> object:
        """Aim the loader. Hold the result until the launch is queued."""
        loader = self._loader
        loader.a_map, loader.a, a_copy = self._a.describe(a)
        loader.b_map, loader.b, b_copy = self._b.describe(b)
        return a_copy, b_copy
