// How tcgen05.mma is told of its operands. tests/simulator/test_against_cutlass.py compares the
// bits with CUTLASS's.
#pragma once

#include "gemm/loader.cuh"

namespace distmm {

// One instruction takes this much of K, a slice of a k-block.
constexpr int kSliceBytes = 32;
constexpr int kKBlockSlices = kSwizzleBytes / kSliceBytes;

// Describes consecutive panels in shared memory. "Transposed" is as in OperandLayout.
template <class Element>
class PanelDescriptor {
 public:
  DISTMM_DEVICE PanelDescriptor(const void* panels, bool transposed) {
    // Between panels; unused with K contiguous.
    const u32 leading_bytes = transposed ? kPanelBytes : 16;
    // The mask drops the bits that name a block.
    low_ = (ptx::shared_address(panels) & 0x3ffff) / 16 | leading_bytes / 16 << 16;
    slice_units_ = (transposed ? kSliceBytes / sizeof(Element) * kSwizzleBytes : kSliceBytes) / 16;
  }

  // For a slice of the panels that lie `bytes` further on.
  DISTMM_DEVICE u64 at(u32 bytes, int slice) const {
    constexpr u64 stride_bytes = 8 * kSwizzleBytes;  // between groups of 8 lines
    constexpr u64 version = 1;
    constexpr u64 swizzle_128 = 2;
    const u32 low = low_ + bytes / 16 + slice * slice_units_;
    return low | stride_bytes / 16 << 32 | version << 46 | swizzle_128 << 61;
  }

 private:
  u32 low_, slice_units_;
};

// A dense product of m x n, summed in fp32. A pair counts both its blocks' rows.
template <class Element>
DISTMM_DEVICE u32 instruction_descriptor(u32 m, u32 n, bool a_transposed, bool b_transposed) {
  static_assert(is_same<Element, bf16> || is_same<Element, fp16> || is_same<Element, e4m3>);
  constexpr u32 fp32 = 1;
  constexpr u32 format = is_same<Element, bf16>;  // fp16 and e4m3 are each 0 of their kind
  return fp32 << 4 | format << 7 | format << 10 | u32{a_transposed} << 15 |
         u32{b_transposed} << 16 | n / 8 << 17 | m / 16 << 24;
}

}  // namespace distmm
