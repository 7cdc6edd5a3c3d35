"""TMA descriptors."""

import ctypes
from collections.abc import Sequence
from functools import cache, lru_cache
from operator import mul

from cuda.bindings import driver as cu

from distmm.jit.driver import check, version

TensorMap = ctypes.c_uint64 * 16

# Of a tensor's address and its strides.
ALIGNMENT = 16
SWIZZLE_BYTES = 128

# Drivers up to CUDA 13.1 set a bit that lets Blackwell's TMA reach past a smaller tensor. Hopper
# ignores it. CUTLASS clears it in the same way.
_SMALL_BYTES = 128 * 1024
_LAST_FAULTY_DRIVER = 13010
_FAULTY_BIT = 1 << 21

# TMA only moves bytes, so the element type matters only by its size.
_TYPES = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}
_SWIZZLES = {
    64: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_NO_INTERLEAVE = cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE
_MODES = (
    cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
)
_wide = lru_cache(4096)(cu.cuuint64_t)


def encode(
    address: int,
    itemsize: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box_lines: int,
    line_bytes: int = SWIZZLE_BYTES,
    cut_bytes: int = 0,
    spanned: int = 0,
) -> "ctypes.Array[ctypes.c_uint64]":
    """Describe a tensor that moves in swizzled boxes of `box_lines` lines of 128 or 64 bytes.

    `sizes` run from the contiguous dimension outwards. `strides` are in bytes, and leave that
    dimension out. The last `cut_bytes` of each line don't move, but keep their room in shared
    memory. `spanned` is the tensor's bytes, if the sizes and strides don't tell them. The GPU's
    context must be current.
    """
    tensor = _TYPES[itemsize], len(sizes), address, [*map(_wide, sizes)], [*map(_wide, strides)]
    box = _box(itemsize, len(sizes), box_lines, line_bytes, cut_bytes)
    encoded = check(cu.cuTensorMapEncodeTiled(*tensor, *box))
    words = TensorMap.from_buffer_copy(TensorMap.from_address(encoded.getPtr()))
    if words[1] & _FAULTY_BIT:
        spanned = spanned or sum(map(mul, sizes, (itemsize, *strides))) - sum(strides)
        if spanned < _SMALL_BYTES and version() <= _LAST_FAULTY_DRIVER:
            words[1] &= ~_FAULTY_BIT
    return words


@cache
def _box(
    itemsize: int, dimensions: int, lines: int, line_bytes: int, cut_bytes: int
) -> tuple[object, ...]:
    ones = [cu.cuuint32_t(1)] * dimensions
    sides = [*map(cu.cuuint32_t, ((line_bytes - cut_bytes) // itemsize, lines)), *ones[2:]]
    return sides, ones, _NO_INTERLEAVE, _SWIZZLES[line_bytes], *_MODES
