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
    const Places places = find();
    auto moments = Welford<Sum>::identity();
    DISTMM_NO_UNROLL
    for (int first = first_col(); first < sink.extent.col; first += Summed * stride()) {
      Words h[Summed];
      sum_some(places, first, load, sum, h, moments);
    }
    const Scaling scaling = join(moments);
    with_weights<Scaled>([&](auto weights) {
      DISTMM_NO_UNROLL
      for (int first = first_col(); first < end_col(); first += weights.count * stride()) {
        Words h[decltype(weights)::count]{};
        weights = {};
        for_each_vector<decltype(weights)::count>(first, sink.extent.col, [&](int i, int col) {
          h[i] = load_words<N>(places.h + col);
          weights.load(norm, i, col);
        });
        scale_some(places, first, h, weights, scaling);
      }
    });
  }

  // The same with one round of loads, where a lane can hold its vectors and their weights. Returns
  // false, with nothing done, if they are too many.
  template <int Held, class Load, class SumOf>
  DISTMM_DEVICE bool write_from_registers(Load&& load, SumOf&& sum) const {
    const Places places = find();
    bool fits = false;
    with_weights<Held>([&](auto weights) {
      if (!(fits = sink.extent.col <= weights.count * stride())) return;
      for_each_vector<decltype(weights)::count>(
          first_col(), sink.extent.col, [&](int i, int col) { weights.load(norm, i, col); });
      Words h[decltype(weights)::count]{};
      auto moments = Welford<Sum>::identity();
      sum_some(places, first_col(), load, sum, h, moments);
      scale_some(places, first_col(), h, weights, join(moments));
    });
    return fits;
  }

 private:
  static constexpr bool kQuantizes = is_same<Normed, e4m3>;
  using Values = Vector<Sum, N>;

  // Where the row starts. The compiler would otherwise work that out again for each vector.
  struct Places {
    const Out* residual;
    Out* h;
    Normed* normed;
  };

  struct Scaling {
    Sum mean, scale;
  };

  // For `Count` of a lane's vectors.
  template <class Weight, int Count, bool MayHaveBias>
  struct Weights {
    static constexpr int count = Count;
    WordsOf<Weight, N> factors[Count], biases[Count];

    DISTMM_DEVICE void load(const Norm& norm, int i, int col) {
      factors[i] = load_words<N>(static_cast<const Weight*>(norm.weight) + col);
      if (MayHaveBias && norm.bias) {
        biases[i] = load_words<N>(static_cast<const Weight*>(norm.bias) + col);
      }
    }
  };

  DISTMM_DEVICE int first_col() const { return team.thread() * N; }
  DISTMM_DEVICE int stride() const { return team.threads() * N; }
  // Of the second pass, in which a warp quantises together.
  DISTMM_DEVICE int end_col() const {
    return sink.extent.col + (kQuantizes ? team.thread() % kWarpSize * N : 0);
  }

  DISTMM_DEVICE Places find() const {
    return {residual(), sink.address<Out>(at),
            row_of(static_cast<Normed*>(norm.normed), norm.normed_strides, at)};
  }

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

  // Calls `visit(i, col)` for a lane's next `Count` vectors that start before `end`.
  template <int Count, class Visit>
  DISTMM_DEVICE void for_each_vector(int first, int end, Visit&& visit) const {
    DISTMM_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (first + i * stride() >= end) break;
      visit(i, first + i * stride());
    }
  }

  // Writes some of the lane's share of h, and adds their moments: about zero, unless `centred`.
  template <int Count, class Load, class SumOf>
  DISTMM_DEVICE void sum_some(const Places& places, int first, Load& load, SumOf& sum,
                              Words (&h)[Count], Welford<Sum>& moments) const {
    const int cols = sink.extent.col, count = ceil_div(cols - first, stride());
    Words added[Count]{};
    DISTMM_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (norm.residual && i < count)
        added[i] = load_words<N>(places.residual + first + i * stride());
    }
    const auto loaded = load(first, lesser(count, Count));
    for_each_vector<Count>(first, cols, [&](int i, int col) {
      const int inside = lesser(N, cols - col);
      h[i] = sum(loaded, i, col);
      if (norm.residual) h[i] = add(h[i], added[i]);
      store_words(places.h + col, h[i]);
      Values x = ptx::widen_vector<Sum, Out>(h[i]);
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
    });
  }

  DISTMM_DEVICE Scaling join(Welford<Sum> moments) const {
    if (norm.centred) {
      moments = team.join(moments);
    } else {
      moments.m2 = team.join(reduction::Sum<Sum>{moments.m2}).value;
    }
    return {moments.mean, ptx::reciprocal_sqrt(moments.m2 / sink.extent.col + Sum(norm.eps))};
  }

  // Gives `use` the call's kind of Weights, in the registers of `Count` plain ones.
  template <int Count, class Use>
  DISTMM_DEVICE void with_weights(Use&& use) const {
    if (sizeof(Sum) != sizeof(Out) && norm.wide_weights) {
      use(Weights<Sum, Count / 4, true>{});
    } else if (norm.bias) {
      use(Weights<Out, Count / 2, true>{});
    } else {
      use(Weights<Out, Count, false>{});
    }
  }

  template <class Weight, int Count, bool MayHaveBias>
  DISTMM_DEVICE void scale_some(const Places& places, int first, const Words (&h)[Count],
                                const Weights<Weight, Count, MayHaveBias>& weights,
                                Scaling scaling) const {
    const int cols = sink.extent.col;
    Normed* const normed = places.normed;
    for_each_vector<Count>(first, end_col(), [&](int i, int col) {
      Values x = ptx::widen_vector<Sum, Out>(h[i]);
      const Values weight = ptx::widen_vector<Sum, Weight>(weights.factors[i]);
      const Values bias = ptx::widen_vector<Sum, Weight>(weights.biases[i]);
      DISTMM_UNROLL
      for (int j = 0; j < N; ++j)
        x[j] = (x[j] - scaling.mean) * scaling.scale * weight[j] + bias[j];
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
    });
  }
};

}  // namespace distmm
