// A team's work on one row of a sum: it adds the residual, and normalises. The row is read from
// memory once: the second pass finds what the same thread wrote in the cache.
//
// Every tensor's rows start on the boundary of a lane's vector, and are padded to the next.
#pragma once

#include "comm/norm.cuh"
#include "comm/slot_sum.cuh"
#include "comm/team.cuh"
#include "epilogue/quantize.cuh"
#include "reduce/monoids.cuh"

namespace distmm {

// A lane's vector has N values. The norm is rounded to `Out`, and then quantised if `Normed` is
// e4m3.
template <class Sum, class Out, class Normed, int N>
struct NormedRow {
  using Words = WordsOf<Out, N>;

  const Norm& norm;
  const TensorSink& sink;  // takes the sum with the residual
  Coord at;
  Team& team;

  // Starts what the row needs from memory on its way to L2, while its sum is awaited.
  DISTMM_DEVICE void prefetch() const {
    constexpr int kLineCols = 128 / sizeof(Out);
    DISTMM_NO_UNROLL
    for (int col = team.thread() * kLineCols; col < sink.extent.col;
         col += team.threads() * kLineCols) {
      if (norm.residual) ptx::prefetch(residual() + col);
      if (team.threads() > kWarpSize) ptx::prefetch(static_cast<const Out*>(norm.weight) + col);
    }
  }

  // A lane has `Summed` vectors in flight in the first pass, and `Scaled` in the second; neither
  // changes any bits. `load(col, count)` loads what makes up its `count` vectors from that column
  // on, and `sum(loaded, i, col)` makes the ith of them.
  template <int Summed, int Scaled, class Load, class SumOf>
  DISTMM_DEVICE void write(Load&& load, SumOf&& sum) const {
    Welford<Sum> moments = sum_row<Summed>(load, sum);
    if (norm.centred) {
      moments = team.join(moments);
    } else {
      moments.m2 = team.join(reduction::Sum<Sum>{moments.m2}).value;
    }
    const Sum scale = ptx::reciprocal_sqrt(moments.m2 / sink.extent.col + Sum(norm.eps));
    if (sizeof(Sum) != sizeof(Out) && norm.wide_weights) {
      scale_row<Sum, Scaled / 4, true>(moments.mean, scale);
    } else if (norm.bias) {
      scale_row<Out, Scaled / 2, true>(moments.mean, scale);
    } else {
      scale_row<Out, Scaled, false>(moments.mean, scale);
    }
  }

 private:
  static constexpr bool kQuantizes = is_same<Normed, e4m3>;
  using Values = Vector<Sum, N>;

  DISTMM_DEVICE const Out* residual() const {
    return row_of(static_cast<const Out*>(norm.residual), norm.residual_strides, at);
  }

  // A sum of two 16-bit values rounds as it would by way of fp32, which has over twice their bits.
  DISTMM_DEVICE static Words add(Words a, const Words& b) {
    if constexpr (sizeof(Out) == 2 && ptx::kAddsPairs) {
      DISTMM_UNROLL
      for (int j = 0; j < a.size; ++j) a[j] = ptx::add_pairs<Out>(a[j], b[j]);
      return a;
    } else {
      Values total = ptx::widen_vector<Sum, Out>(a);
      const Values more = ptx::widen_vector<Sum, Out>(b);
      DISTMM_UNROLL
      for (int j = 0; j < N; ++j) total[j] += more[j];
      return bit_cast<Words>(ptx::round_vector<Out>(total));
    }
  }

  // Of the first `count` values.
  DISTMM_DEVICE static Welford<Sum> moments_of(const Values& x, int count) {
    Sum total = 0, m2 = 0;
    DISTMM_UNROLL
    for (int j = 0; j < N; ++j) total += x[j];
    const Sum mean = count == N ? total * (Sum{1} / N) : total / count;
    DISTMM_UNROLL
    for (int j = 0; j < N; ++j) m2 += j < count ? (x[j] - mean) * (x[j] - mean) : 0;
    return {Sum(count), mean, m2};
  }

  // Writes the thread's share of h, and returns its moments: about zero, unless `centred`.
  template <int Count, class Load, class SumOf>
  DISTMM_DEVICE Welford<Sum> sum_row(Load& load, SumOf& sum) const {
    const int stride = team.threads() * N, cols = sink.extent.col;
    const Out* const others = residual();
    Out* const h = sink.address<Out>(at);
    auto moments = Welford<Sum>::identity();
    DISTMM_NO_UNROLL
    for (int first = team.thread() * N; first < cols; first += Count * stride) {
      const int count = ceil_div(cols - first, stride);
      Words added[Count]{};
      DISTMM_UNROLL
      for (int i = 0; i < Count; ++i) {
        if (norm.residual && i < count) added[i] = load_words<N>(others + first + i * stride);
      }
      const auto loaded = load(first, count);
      DISTMM_UNROLL
      for (int i = 0; i < Count; ++i) {
        if (i >= count) break;
        const int col = first + i * stride, inside = lesser(N, cols - col);
        Words words = sum(loaded, i, col);
        if (norm.residual) words = add(words, added[i]);
        store_words(h + col, words);
        Values x = ptx::widen_vector<Sum, Out>(words);
        if (inside < N) {
          DISTMM_UNROLL
          for (int j = 0; j < N; ++j) x[j] = j < inside ? x[j] : 0;
        }
        if (norm.centred) {
          moments.join(moments_of(x, inside));
        } else {
          DISTMM_UNROLL
          for (int j = 0; j < N; ++j) moments.m2 += x[j] * x[j];
        }
      }
    }
    return moments;
  }

  template <class Weight, int Count, bool MayHaveBias>
  DISTMM_DEVICE void scale_row(Sum mean, Sum scale) const {
    const int thread = team.thread(), stride = team.threads() * N;
    const int cols = sink.extent.col;
    const Out* const h = sink.address<Out>(at);
    Normed* const normed = row_of(static_cast<Normed*>(norm.normed), norm.normed_strides, at);
    // A warp quantises together.
    const int end = cols + (kQuantizes ? thread % kWarpSize * N : 0);
    DISTMM_NO_UNROLL
    for (int first = thread * N; first < end; first += Count * stride) {
      Words values[Count]{};
      WordsOf<Weight, N> weights[Count]{}, biases[Count]{};
      DISTMM_UNROLL
      for (int i = 0; i < Count; ++i) {
        const int col = first + i * stride;
        if (col >= cols) break;
        values[i] = load_words<N>(h + col);
        weights[i] = load_words<N>(static_cast<const Weight*>(norm.weight) + col);
        if (MayHaveBias && norm.bias)
          biases[i] = load_words<N>(static_cast<const Weight*>(norm.bias) + col);
      }
      DISTMM_UNROLL
      for (int i = 0; i < Count; ++i) {
        const int col = first + i * stride;
        if (col >= end) break;
        Values x = ptx::widen_vector<Sum, Out>(values[i]);
        const Values weight = ptx::widen_vector<Sum, Weight>(weights[i]);
        const Values bias = ptx::widen_vector<Sum, Weight>(biases[i]);
        DISTMM_UNROLL
        for (int j = 0; j < N; ++j) x[j] = (x[j] - mean) * scale * weight[j] + bias[j];
        const Words words = bit_cast<Words>(ptx::round_vector<Out>(x));
        if constexpr (kQuantizes) {
          x = ptx::widen_vector<Sum, Out>(words);
          DISTMM_UNROLL
          for (int j = 0; j < N; ++j) x[j] = col + j < cols ? x[j] : 0;
          const Quantized<N> found(x);
          if (col < cols) found.store(normed, row_of(norm.scales, norm.scale_strides, at), 1, col);
        } else {
          store_words(normed + col, words);
        }
      }
    }
  }
};

}  // namespace distmm
