// Reads a tensor-core operand from shared memory, by the ISA's canonical layouts. Architectures
// pack a descriptor's fields differently, but mean the same by them.
#pragma once

#include "machine.hpp"

namespace model {

constexpr int element_bytes(Format format) { return format == Format::e4m3 ? 1 : 2; }

// One instruction takes 32 bytes of K.
constexpr int instruction_k(Format format) { return 32 / element_bytes(format); }
constexpr int kMostInstructionK = 32;

struct MatrixLayout {
  u32 start, leading_bytes, stride_bytes;
  u32 span;       // of the swizzle, or 16 for none
  bool mn_major;  // else K is contiguous

  // The address of the 16 bytes from (mn, k) along the contiguous dimension.
  u32 unit(u32 mn, u32 k, u32 size) const {
    u32 offset;
    if (!mn_major) {
      const u32 unit_bytes = span == 16 ? leading_bytes : 16;
      offset = mn / 8 * stride_bytes + mn % 8 * span + k * size / 16 * unit_bytes;
    } else if (span == 16) {
      offset = mn * size / 16 * stride_bytes + k / 8 * leading_bytes + k % 8 * 16;
    } else {
      const u32 byte = mn * size;
      offset = byte / span * leading_bytes + byte % span + k / 8 * stride_bytes + k % 8 * span;
    }
    return swizzled(start + offset, span);
  }
};

// It has a bias of 7, subnormals, no infinity, and one NaN of each sign.
inline float widen_e4m3(u8 bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  if ((bits & 0x7f) == 0x7f) return __builtin_nanf("");
  const float size = (exponent == 0 ? fraction : (8 + fraction) << (exponent - 1)) / 512.0f;
  return bits & 0x80 ? -size : size;
}

inline float widen(const u8* element, Format format) {
  if (format == Format::e4m3) return widen_e4m3(*element);
  const u16 bits = element[0] | element[1] << 8;
  if (format == Format::bf16) return std::bit_cast<float>(u32{bits} << 16);
  return std::bit_cast<_Float16>(bits);
}

// Fills `to[k * count + i]` with element (first + i, k).
inline void read_operand(Block& block, const MatrixLayout& layout, Format format, int first,
                         int count, const View& before, const Access& access, float* to) {
  const int size = element_bytes(format), per_unit = 16 / size;
  for (int i = 0; i < count; i += layout.mn_major ? per_unit : 1) {
    for (int k = 0; k < instruction_k(format); k += layout.mn_major ? 1 : per_unit) {
      const u8* const from = block.shared() + layout.unit(first + i, k, size) - kSharedStart;
      if (!block.region->holds(from, 16)) {
        fail("out of bounds: a matrix descriptor leaves shared memory at " + locate(access.pc));
      }
      block.region->touch(from, 16, before, access);
      const int step = layout.mn_major ? 1 : count;
      for (int j = 0; j < per_unit; ++j) {
        to[k * count + i + j * step] = widen(from + j * size, format);
      }
    }
  }
}

}  // namespace model
