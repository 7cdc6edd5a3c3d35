// The scales of 8-bit operands, applied between the mainloop and the writer.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/memory.cuh"

namespace distmm {

// One factor for each row of a, or each column of b. A stride of zero repeats one.
struct Scale {
  const float* data;
  i64 batch_stride;
  i64 stride;

  DISTMM_DEVICE float at(int batch, int index) const {
    return ptx::load_constant(data + batch * batch_stride + index * stride);
  }
};

struct Scales {
  Scale a, b;
};

// The stage that a writer gets: the mainloop's own, with the scales applied if Element has any.
template <class Element, class Sums>
class ScaledStage {
 public:
  using Tile = typename Sums::Tile;
  static constexpr int warps = Sums::warps;
  static constexpr int fragment_cols = Sums::fragment_cols;

  DISTMM_DEVICE ScaledStage(Sums& sums, const Scales& scales, Coord tile, const Shape& shape)
      : sums_(sums), scales_(scales), tile_(tile), shape_(shape) {}

  template <int First, int Cols, class Visit>
  DISTMM_DEVICE void for_each_fragment(Visit&& visit) const {
    sums_.template for_each_fragment<First, Cols>([&](int row, int col, auto fragment) {
      if constexpr (sizeof(Element) == 1) {
        const float a = scales_.a.at(tile_.batch, lesser(tile_.row + row, shape_.m - 1));
        DISTMM_UNROLL
        for (int i = 0; i < fragment_cols; ++i) {
          const float b = scales_.b.at(tile_.batch, lesser(tile_.col + col + i, shape_.n - 1));
          fragment[i] = fragment[i] * a * b;
        }
      }
      visit(row, col, fragment);
    });
  }

  DISTMM_DEVICE void release() const { sums_.release(); }

 private:
  Sums& sums_;
  const Scales& scales_;
  Coord tile_;
  const Shape& shape_;
};

}  // namespace distmm
