"""Makes FP8 with block scales: by one launch on Hopper, else by torch, with the same bits."""

import threading
from ctypes import c_int64, c_uint32, c_uint64
from functools import cache

import torch
from torch import Tensor

from distmm.jit import driver, versions
from distmm.jit.build import Build, Struct, fields
from distmm.jit.launch import Launch
from distmm.jit.streams import current_stream
from distmm.kernels.call import FP8, SCALE_BLOCK
from distmm.kernels.exchange import CPP_TYPES
from distmm.splits import ceil_div

BY_ROWS = (1, SCALE_BLOCK)
_LARGEST = torch.finfo(FP8).max
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_THREADS, _THREAD_VALUES = 256, 8


class Quantizing(Struct):
    _fields_ = fields(
        ("from to scales", c_uint64),
        ("row_stride", c_int64),
        ("scale_strides", c_int64 * 2),
        ("rows cols row_blocks", c_uint32),
    )


@cache
def quantize_build(dtype: torch.dtype) -> Build:
    return Build(
        name="distmm_quantize",
        includes=("epilogue/quantize_kernel.cuh",),
        entry=f"quantize_kernel<{CPP_TYPES[dtype]}>",
        parameters=(Quantizing,),
        threads=str(_THREADS),
        early=True,
    )


def new_results(x: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    blocks = map(ceil_div, x.shape[-2:], block)
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(*x.shape[:-2], *blocks, dtype=torch.float32)


def quantized(x: Tensor, block: tuple[int, int] = BY_ROWS) -> tuple[Tensor, Tensor]:
    q, scales = new_results(x, block)
    if not x.numel():
        return q, scales
    suits = block == BY_ROWS and x.shape[-1] % _THREAD_VALUES == 0 and scales.numel() < 2**31
    if suits and x.is_cuda and (kernel := _kernel_on(x.device.index, x.dtype)):
        kernel(x, q, scales)
    else:
        quantize_by_torch(x, block, q, scales)
    return q, scales


def quantize_by_torch(x: Tensor, block: tuple[int, int], q: Tensor, scales: Tensor) -> None:
    if not x.numel():
        return
    (rows, cols), (high, wide) = x.shape[-2:], map(min, block, x.shape[-2:])
    padded = torch.nn.functional.pad(x.float(), (0, -cols % wide, 0, -rows % high))
    blocks = padded.unflatten(-1, (-1, wide)).unflatten(-3, (-1, high))
    most = blocks.abs().amax((-3, -1), keepdim=True)
    # On a GPU, torch would divide by a Python number through its rounded reciprocal.
    found = most / most.new_full((), _LARGEST)
    # A subnormal scale may have been rounded down by much.
    values = (blocks / found.masked_fill(found == 0, 1)).clamp_(-_LARGEST, _LARGEST)
    q.copy_(values.flatten(-2).flatten(-3, -2)[..., :rows, :cols])
    scales.copy_(found.squeeze(-1, -3))


class RowQuantizer:
    """The kernel for one GPU and dtype."""

    def __init__(self, gpu: driver.Gpu, dtype: torch.dtype) -> None:
        self._gpu, self._job = gpu, Quantizing()
        self._launch = Launch(gpu, quantize_build(dtype), self._job)
        self._lock = threading.Lock()  # the parameters are edited in place

    def __call__(self, x: Tensor, q: Tensor, scales: Tensor) -> None:
        """`q` is contiguous, and the rows of `scales` are evenly spaced."""
        x, scales, job = x.resolve_neg().flatten(0, -2), scales.flatten(0, -2), self._job
        if x.stride(1) != 1 or (x.data_ptr() | x.stride(0) * x.itemsize) % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        blocks = ceil_div(scales.numel() * SCALE_BLOCK, _THREADS * _THREAD_VALUES)
        addresses = x.data_ptr(), q.data_ptr(), scales.data_ptr()
        with self._lock, self._gpu.current():
            job.__init__(*addresses, x.stride(0), scales.stride(), *x.shape, scales.shape[1])  # type: ignore[misc]
            self._launch.queue(blocks, current_stream(self._gpu.index))


@cache
def _kernel_on(index: int, dtype: torch.dtype) -> RowQuantizer | None:
    gpu = driver.gpu(index)
    runs = gpu.arch == "sm_90a" and dtype in _DTYPES and not versions.cannot_build()
    return RowQuantizer(gpu, dtype) if runs else None
