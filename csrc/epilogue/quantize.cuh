// Turns rows into e4m3, with a scale for each 128 values. The bits are those of distmm.quantize.
#pragma once

#include "gemm/scale.cuh"
#include "ptx/convert.cuh"
#include "ptx/sync.cuh"

namespace distmm {

template <int N>
struct Quantized {
  static constexpr int lanes = kScaleBlock / N;  // that share a block
  static_assert(lanes <= kWarpSize);

  Vector<e4m3, N> values;
  float scale;

  // On a whole warp, whose lanes hold consecutive values from the start of a block on.
  DISTMM_DEVICE explicit Quantized(Vector<float, N> x) {
    u32 most = 0;  // as integers, NaN is the greatest
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) most = greater(most, bit_cast<u32>(x[i]) & 0x7fffffff);
    DISTMM_UNROLL
    for (int step = 1; step < lanes; step *= 2) {
      most = greater<u32>(most, ptx::warp_broadcast(most, ptx::lane_index() ^ step));
    }
    scale = bit_cast<float>(most) / 448;
    const float divisor = scale == 0 ? 1 : scale;
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) x[i] /= divisor;
    values = ptx::round_vector<e4m3>(x);
  }

  // For the values from column `col` on, of a row whose scales are `stride` apart.
  DISTMM_DEVICE void store(e4m3* row, float* scales, i64 stride, int col) const {
    *reinterpret_cast<Vector<e4m3, N>*>(row + col) = values;
    if (col % kScaleBlock == 0) scales[col / kScaleBlock * stride] = scale;
  }
};

}  // namespace distmm
