// Turns rows into e4m3, with a scale for each 128 values. The bits are those of distmm.quantize.
#pragma once

#include "gemm/scale.cuh"
#include "gemm/tile.cuh"
#include "ptx/convert.cuh"
#include "ptx/math.cuh"

namespace distmm {

// As integers, NaN is the greatest.
DISTMM_DEVICE u32 magnitude_bits(float x) { return bit_cast<u32>(x) & 0x7fffffff; }

// Divides a block's values by its scale. These are the steps of a rounded division, but the values
// share the reciprocal, and a power of two replaces the branch for extreme exponents.
class QuantizedBlock {
 public:
  QuantizedBlock() = default;

  // Takes the greatest of the values' `magnitude_bits`.
  DISTMM_DEVICE explicit QuantizedBlock(u32 most) : scale_(bit_cast<float>(most) / 448) {
    const float divisor = scale_ == 0 ? 1 : scale_;
    boost_ = divisor < 0x1p-40f ? 0x1p80f : divisor > 0x1p40f ? 0x1p-64f : 1;
    divisor_ = lesser(0x1p64f, divisor * boost_);  // so that a number over infinity is zero
    const float rough = ptx::reciprocal(divisor * boost_);
    reciprocal_ = fmaf(fmaf(-divisor_, rough, 1), rough, rough);
  }

  DISTMM_DEVICE float scale() const { return scale_; }

  template <int N>
  DISTMM_DEVICE Vector<float, N> divided(Vector<float, N> x) const {
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) {
      const float boosted = x[i] * boost_, rough = boosted * reciprocal_;
      x[i] = fmaf(-fmaf(rough, divisor_, -boosted), reciprocal_, rough);  // -0 stays so
    }
    return x;
  }

 private:
  float scale_, boost_, divisor_, reciprocal_;
};

template <int N>
struct Quantized {
  static constexpr int lanes = kScaleBlock / N;  // that share a block
  static_assert(lanes <= kWarpSize);

  Vector<e4m3, N> values;
  float scale;

  // On a whole warp, whose lanes hold consecutive values from the start of a block on.
  DISTMM_DEVICE explicit Quantized(Vector<float, N> x) {
    u32 most = 0;
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) most = greater(most, magnitude_bits(x[i]));
    const QuantizedBlock block(joined_across<lanes>(most, greater<u32>));
    scale = block.scale();
    values = ptx::round_vector<e4m3>(block.divided(x));
  }

  // For the values from column `col` on, of a row whose scales are `stride` apart.
  DISTMM_DEVICE void store(e4m3* row, float* scales, i64 stride, int col) const {
    *reinterpret_cast<Vector<e4m3, N>*>(row + col) = values;
    if (col % kScaleBlock == 0) scales[col / kScaleBlock * stride] = scale;
  }
};

}  // namespace distmm
