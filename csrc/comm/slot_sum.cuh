// The sum over the ranks' slots, and the sink that writes it to a tensor.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

namespace distmm {

// `count` vectors of 16 bytes, `stride` bytes apart, in each of some slots. A stride of some rows
// walks down a tile; a stride of some vectors walks along a row.
struct Vectors {
  const u8* first;
  i64 slot_bytes, stride;
  int count;

  DISTMM_DEVICE const u8* at(int i, int slot) const {
    return first + i * stride + slot * slot_bytes;
  }
};

// Loads vector i of each slot into `values[i * Slots + slot]`. All loads are issued before the
// first is used.
template <int Slots, int Count>
DISTMM_DEVICE void load_slots(const Vectors& from, Bytes16 (&values)[Count]) {
  DISTMM_UNROLL
  for (int index = 0; index < Count; ++index) {
    // Left undefined, a register that a load may skip would stay reserved through the caller's
    // loop.
    values[index] = {};
    if (index / Slots < from.count)
      values[index] = ptx::load_once(from.at(index / Slots, index % Slots));
  }
}

// N values as whole words, which the compiler keeps in registers and moves at once.
template <class T, int N>
using WordsOf = Vector<u32, N * sizeof(T) / 4>;

template <int N, class T>
DISTMM_DEVICE WordsOf<T, N> load_words(const T* from) {
  return *reinterpret_cast<const WordsOf<T, N>*>(from);
}

template <class Words>
DISTMM_DEVICE void store_words(void* to, const Words& words) {
  *static_cast<Words*>(to) = words;
}

// A tensor whose columns are contiguous, and what is done to a sum on its way there.
struct TensorSink {
  void* data;
  const void* bias;              // null, or one for each of the tensor's columns
  i64 batch_stride, row_stride;  // in elements
  Coord extent;
  int average;
  int aligned;  // whether every vector that lies wholly inside may be stored as one

  template <class Out>
  DISTMM_DEVICE Out* address(Coord at) const {
    return static_cast<Out*>(data) + at.batch * batch_stride + at.row * row_stride + at.col;
  }

  template <int N>
  DISTMM_DEVICE bool takes_whole(int col) const {
    return aligned && col >= 0 && col + N <= extent.col;
  }

  // For a vector from column `col` on, which may lie before the first column or pass the last.
  template <class Out, class Words>
  DISTMM_DEVICE void store_inside(Out* to, int col, const Words& words) const {
    const auto values = bit_cast<Vector<Out, sizeof(Words) / sizeof(Out)>>(words);
    DISTMM_UNROLL
    for (int j = 0; j < values.size; ++j) {
      if (u32(col + j) < u32(extent.col)) to[j] = values[j];
    }
  }

  // Writes NaN, if `at` is inside.
  template <class Out>
  DISTMM_DEVICE void spoil(Coord at) const {
    if (u32(at.row) < u32(extent.row) && u32(at.col) < u32(extent.col)) {
      *address<Out>(at) = ptx::round_to<Out>(ptx::quiet_nan());
    }
  }
};

// Sums a vector of `Wire` from each of `Ranks` slots in rank order, averages it, adds the bias of
// its columns, and rounds once. A vector that is `Finished` has had all that.
template <class Wire, class Sum, class Out, int Ranks, bool Finished>
class Finish {
  static constexpr int N = sizeof(Bytes16) / sizeof(Wire);

 public:
  DISTMM_DEVICE Finish(const TensorSink& sink, int col) : average_(sink.average) {
    // Adding -0 changes nothing, not even the sign of a zero.
    DISTMM_UNROLL
    for (int j = 0; j < N; ++j) bias_[j] = -0.0f;
    if (sink.bias == nullptr || Finished) return;
    DISTMM_UNROLL
    for (int j = 0; j < N; ++j) {
      const int inside = lesser(greater(col + j, 0), sink.extent.col - 1);
      bias_[j] = ptx::widen(ptx::load_constant(static_cast<const Out*>(sink.bias) + inside));
    }
  }

  DISTMM_DEVICE WordsOf<Out, N> operator()(const Bytes16* slots) const {
    if constexpr (Finished) return slots[0];
    auto sum = ptx::widen_vector<Sum, Wire>(slots[0]);
    DISTMM_UNROLL
    for (int rank = 1; rank < Ranks; ++rank) {
      const auto partial = ptx::widen_vector<Sum, Wire>(slots[rank]);
      DISTMM_UNROLL
      for (int j = 0; j < N; ++j) sum[j] += partial[j];
    }
    return (*this)(slots, sum);
  }

  // With a sum that the caller has made of those slots.
  DISTMM_DEVICE WordsOf<Out, N> operator()(const Bytes16*, Vector<Sum, N> sum) const {
    // Only a power of two has an exact reciprocal.
    constexpr bool divides = (Ranks & (Ranks - 1)) != 0;
    if (divides && average_) {
      DISTMM_UNROLL
      for (int j = 0; j < N; ++j) sum[j] /= Ranks;
    }
    const Sum scale = !divides && average_ ? Sum{1} / Ranks : 1;
    DISTMM_UNROLL
    for (int j = 0; j < N; ++j) sum[j] = sum[j] * scale + bias_[j];
    return bit_cast<WordsOf<Out, N>>(ptx::round_vector<Out>(sum));
  }

 private:
  bool average_;
  Vector<Sum, N> bias_;
};

}  // namespace distmm
