// The sum over the ranks' slots, and the sink that writes it to a tensor.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

namespace distmm {

// Sums `count` (at most `Count`) vectors of 16 bytes, `step_bytes` apart, over the slots, in rank
// order, and calls `sink(i, sum)` for each. A step of some rows walks down a tile; a step of some
// vectors walks along a row. All loads are issued before the first is used.
template <class Wire, class Sum, int Ranks, int Count, class Sink>
DISTMM_DEVICE void sum_slots(const u8* first, i64 slot_bytes, i64 step_bytes, int count,
                             Sink&& sink) {
  Bytes16 partials[Count][Ranks];
  DISTMM_UNROLL
  for (int i = 0; i < Count; ++i) {
    DISTMM_UNROLL
    for (int rank = 0; rank < Ranks; ++rank) {
      if (i < count) partials[i][rank] = ptx::load_once(first + i * step_bytes + rank * slot_bytes);
    }
  }
  DISTMM_UNROLL
  for (int i = 0; i < Count; ++i) {
    if (i >= count) break;
    auto sum = ptx::widen_vector<Sum, Wire>(partials[i][0]);
    DISTMM_UNROLL
    for (int rank = 1; rank < Ranks; ++rank) {
      const auto partial = ptx::widen_vector<Sum, Wire>(partials[i][rank]);
      DISTMM_UNROLL
      for (int j = 0; j < sum.size; ++j) sum[j] += partial[j];
    }
    sink(i, sum);
  }
}

// Writes sum / divisor + bias, rounded once, to a tensor whose columns are contiguous.
struct TensorSink {
  void* data;
  const void* bias;              // null, or one for each of the tensor's columns
  i64 batch_stride, row_stride;  // in elements
  Coord extent;
  int divisor;
  float reciprocal;
  int aligned;  // whether every vector that lies wholly inside may be stored as one

  // Takes the sums of one vector of columns, row after row, with no branch and little code. After a
  // short matmul the sum's time is mostly that of fetching its instructions.
  template <class Out, class Sum, int N>
  struct Columns {
    Out* first;
    i64 row_stride;
    Sum scale;
    Vector<Sum, N> bias;

    DISTMM_DEVICE void write(int row, Vector<Sum, N> sum) const {
      DISTMM_UNROLL
      for (int j = 0; j < N; ++j) sum[j] = sum[j] * scale + bias[j];
      using Words = Vector<u32, N * sizeof(Out) / 4>;
      *reinterpret_cast<Words*>(first + row * row_stride) =
          bit_cast<Words>(ptx::round_vector<Out>(sum));
    }
  };

  // Whether `columns` serves the N from `col` on. Only a power of two has an exact reciprocal.
  template <int N>
  DISTMM_DEVICE bool has_columns(int col) const {
    return aligned && col >= 0 && col + N <= extent.col && (divisor & (divisor - 1)) == 0;
  }

  template <class Out, class Sum, int N>
  DISTMM_DEVICE Columns<Out, Sum, N> columns(Coord at) const {
    Columns<Out, Sum, N> result{address<Out>(at), row_stride, reciprocal};
    DISTMM_UNROLL
    for (int j = 0; j < N; ++j) {
      // Adding -0 changes nothing, not even the sign of a zero.
      result.bias[j] =
          bias ? ptx::widen(ptx::load_constant(static_cast<const Out*>(bias) + at.col + j)) : -0.0f;
    }
    return result;
  }

  // Any other case. `at.col` may lie before the first column, and the vector may pass the last.
  template <class Out, class Sum, int N>
  DISTMM_DEVICE void write(Coord at, Vector<Sum, N> sum) const {
    const auto inside = [&](int j) { return u32(at.col + j) < u32(extent.col); };
    if (divisor != 1) {
      DISTMM_UNROLL
      for (int j = 0; j < N; ++j) sum[j] /= divisor;
    }
    if (bias != nullptr) {
      DISTMM_UNROLL
      for (int j = 0; j < N; ++j) {
        const Out* const from = static_cast<const Out*>(bias) + at.col + j;
        if (inside(j)) sum[j] += ptx::widen(ptx::load_constant(from));
      }
    }
    const Vector<Out, N> rounded = ptx::round_vector<Out>(sum);
    Out* const to = address<Out>(at);
    if (aligned && inside(0) && inside(N - 1)) {
      using Words = Vector<u32, sizeof(rounded) / 4>;
      *reinterpret_cast<Words*>(to) = bit_cast<Words>(rounded);
    } else {
      DISTMM_UNROLL
      for (int j = 0; j < N; ++j) {
        if (inside(j)) to[j] = rounded[j];
      }
    }
  }

  // Writes NaN, if `at` is inside.
  template <class Out>
  DISTMM_DEVICE void spoil(Coord at) const {
    if (u32(at.row) < u32(extent.row) && u32(at.col) < u32(extent.col)) {
      *address<Out>(at) = ptx::round_to<Out>(ptx::quiet_nan());
    }
  }

 private:
  template <class Out>
  DISTMM_DEVICE Out* address(Coord at) const {
    return static_cast<Out*>(data) + at.batch * batch_stride + at.row * row_stride + at.col;
  }
};

}  // namespace distmm
