// Reads a tensor-core operand from shared memory, by the ISA's canonical layouts. Architectures
// pack a descriptor's fields differently, but mean the same by them.
#pragma once

#include "machine.hpp"

namespace model {

// Of one instruction, for 16-bit elements.
constexpr int kInstructionK = 16;

struct MatrixLayout {
  u32 start, leading_bytes, stride_bytes;
  u32 span;       // of the swizzle, or 16 for none
  bool mn_major;  // else K is contiguous

  // The address of the 8 elements from (mn, k) along the contiguous dimension.
  u32 unit(u32 mn, u32 k) const {
    u32 offset;
    if (!mn_major) {
      offset = mn / 8 * stride_bytes + mn % 8 * span + k / 8 * (span == 16 ? leading_bytes : 16);
    } else if (span == 16) {
      offset = mn / 8 * stride_bytes + k / 8 * leading_bytes + k % 8 * 16;
    } else {
      offset = mn * 2 / span * leading_bytes + mn * 2 % span + k / 8 * stride_bytes + k % 8 * span;
    }
    return swizzled(start + offset, span);
  }
};

inline float widen(u16 bits, Format format) {
  if (format == Format::bf16) return std::bit_cast<float>(u32{bits} << 16);
  return std::bit_cast<_Float16>(bits);
}

// Fills `to[k * count + i]` with element (first + i, k).
inline void read_operand(Block& block, const MatrixLayout& layout, Format format, int first,
                         int count, const View& before, const Access& access, float* to) {
  for (int i = 0; i < count; i += layout.mn_major ? 8 : 1) {
    for (int k = 0; k < kInstructionK; k += layout.mn_major ? 1 : 8) {
      const u8* const from = block.shared() + layout.unit(first + i, k) - kSharedStart;
      if (!block.region->holds(from, 16)) {
        fail("out of bounds: a matrix descriptor leaves shared memory at " + locate(access.pc));
      }
      block.region->touch(from, 16, before, access);
      u16 bits[8];
      std::memcpy(bits, from, 16);
      const int step = layout.mn_major ? 1 : count;
      for (int j = 0; j < 8; ++j) to[k * count + i + j * step] = widen(bits[j], format);
    }
  }
}

}  // namespace model
