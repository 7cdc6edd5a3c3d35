// Where an 8-bit operand's scales lie in memory.
#pragma once

#include "ptx/base.cuh"

namespace distmm {

// The side of a block of values that share a scale.
constexpr int kScaleBlock = 128;

// The scales of one row of a or one column of b, along K.
template <class T>
struct ScaleRun {
  const T* first;
  u32 stride_bytes;

  DISTMM_DEVICE const T* at(u32 k_block) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(first) +
                                      u64{k_block} * stride_bytes);
  }
};

// A *line* is a row of a or a column of b. A stride of zero repeats one scale.
struct Scale {
  const void* data;
  i64 batch_stride, stride;
  u32 k_stride_bytes;
  int lines;  // of the operand

  // Where each run serves `Lines` lines. A line past the last gets the last one's.
  template <class T, int Lines = 1>
  DISTMM_DEVICE ScaleRun<T> of(int batch, int line) const {
    const u32 index = u32(lesser(line, lines - 1)) / Lines;
    return {static_cast<const T*>(data) + batch * batch_stride + index * stride, k_stride_bytes};
  }
};

}  // namespace distmm
