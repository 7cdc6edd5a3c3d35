// The collector that sums a source row by row, adds a residual, and normalises. A row is read from
// memory once: its second pass finds what the same thread wrote in the cache.
//
// Every tensor's rows start on the boundary of a lane's vector, and are padded to the next.
#pragma once

#include "comm/exchange.cuh"
#include "comm/team.cuh"
#include "epilogue/quantize.cuh"
#include "reduce/monoids.cuh"

namespace distmm {

// The norm is rounded to `Out`, and then quantised if `Normed` is e4m3.
template <class Source, class Sum, class Out, class Normed = Out>
struct RowNorm {
  using Scratch = TeamScratch;

  // A team's warps wait for each other, so the work is left to `finish`, where none can have
  // dropped out.
  DISTMM_DEVICE static bool collect(const Exchange&, BlockState&) { return true; }

  DISTMM_DEVICE static void finish(const Exchange& exchange, BlockState& state, Scratch& scratch) {
    using Greatest = reduction::Extreme<u32, true>;
    Team team(scratch, exchange.norm.team);
    if (!team.is_whole()) return;
    const auto take = [&] {
      return team.join_warps(Greatest{team.leads() ? state.take(Source::work) : 0}).value;
    };
    for (Row row; nth_row(exchange, take(), row);) {
      if (row.at.row < 0) continue;
      prefetch(exchange, row, team);
      if constexpr (!Source::in_packets) {
        // Each warp's acquires precede every warp's reads.
        if (team.join_warps(Greatest{!wait(exchange, state, row, team)}).value) return state.fail();
      }
      normalise(exchange, state, row, team);
    }
  }

  DISTMM_DEVICE static void spoil(const Exchange& exchange, int block) {
    const Norm& norm = exchange.norm;
    Row row;
    for (u32 turn = 0; nth_row(exchange, BlockState::item(turn, block), row); ++turn) {
      const Coord at = in_sink(exchange, row);
      DISTMM_NO_UNROLL
      for (int col = ptx::thread_index(); row.at.row >= 0 && col < exchange.sink.extent.col;
           col += ptx::block_threads()) {
        exchange.sink.spoil<Out>({at.batch, at.row, col});
        Normed& normed = row_of(static_cast<Normed*>(norm.normed), norm.normed_strides, at)[col];
        if constexpr (kQuantizes) {
          normed = {0x7f};
          if (col % kScaleBlock) continue;
          row_of(norm.scales, norm.scale_strides, at)[col / kScaleBlock] = ptx::quiet_nan();
        } else {
          normed = ptx::round_to<Out>(ptx::quiet_nan());
        }
      }
    }
  }

 private:
  using Element = typename Source::Element;
  static constexpr bool kQuantizes = is_same<Normed, e4m3>;
  static constexpr int N = sizeof(Bytes16) / sizeof(Element);
  using Values = Vector<Sum, N>;
  using Words = WordsOf<Out, N>;

  // How many of a lane's vectors are in flight in each pass, as registers allow.
  static constexpr int kSummed = (Source::slots == 1   ? 8
                                  : Source::slots <= 2 ? (Source::in_packets ? 4 : 6)
                                  : Source::slots <= 4 ? 3
                                                       : 2) /
                                 (sizeof(Words) > 16 ? 2 : 1);
  static constexpr int kScaled = sizeof(Words) > 16 ? 4 : 8;

  // A look at a row's flags is many loads, which hold up the sums that the row waits for.
  static constexpr u32 kPauseNs = 500;

  struct Row {
    int owner;
    Coord at;  // in its shard; the row is negative if that shard has too few for this item
  };

  // Returns false past the last. Rank 0's shard is the largest.
  DISTMM_DEVICE static bool nth_row(const Exchange& exchange, u32 item, Row& row) {
    const u32 index = item / Source::parts;
    row.owner = Source::owner(exchange, item % Source::parts);
    const Coord extent = exchange.shards[row.owner].extent;
    row.at = {0, -1, 0};
    if (index >= u32(extent.batch * extent.row)) {
      const Coord largest = exchange.shards[0].extent;
      return Source::finished && index < u32(largest.batch * largest.row);
    }
    row.at = {int(index / extent.row), int(index % extent.row), 0};
    return true;
  }

  DISTMM_DEVICE static Coord in_sink(const Exchange& exchange, const Row& row) {
    const Coord corner = Source::corner(exchange, row.owner);
    return {corner.batch + row.at.batch, corner.row + row.at.row, 0};
  }

  template <class T>
  DISTMM_DEVICE static T* row_of(T* data, const i64 (&strides)[2], Coord at) {
    return data + at.batch * strides[0] + at.row * strides[1];
  }

  // Waits for this warp's share of the row's cells.
  DISTMM_DEVICE static bool wait(const Exchange& exchange, BlockState& state, const Row& row,
                                 const Team& team) {
    const Shard& shard = exchange.shards[row.owner];
    const Coord at{shard.origin.batch + row.at.batch, shard.origin.row + row.at.row, 0};
    const int each = ceil_div(shard.panels, team.threads() / kWarpSize);
    const int first = team.thread() / kWarpSize * each;
    return Source::wait(exchange, state.epoch, row.owner, shard.cell_index<Element>(at) + first,
                        lesser(each, shard.panels - first), [&] {
                          state.pause(exchange.poll_cycles);
                          ptx::sleep(kPauseNs);
                        });
  }

  // Starts what the row needs from memory on its way to L2, while the slots are awaited.
  DISTMM_DEVICE static void prefetch(const Exchange& exchange, const Row& row, const Team& team) {
    constexpr int kLineCols = 128 / sizeof(Out);
    const Norm& norm = exchange.norm;
    const Out* const residual = row_of(static_cast<const Out*>(norm.residual),
                                       norm.residual_strides, in_sink(exchange, row));
    DISTMM_NO_UNROLL
    for (int col = team.thread() * kLineCols; col < exchange.sink.extent.col;
         col += team.threads() * kLineCols) {
      if (norm.residual) ptx::prefetch(residual + col);
      if (team.threads() > kWarpSize) ptx::prefetch(static_cast<const Out*>(norm.weight) + col);
    }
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

  DISTMM_DEVICE static void normalise(const Exchange& exchange, BlockState& state, const Row& row,
                                      Team& team) {
    const Norm& norm = exchange.norm;
    const Coord at = in_sink(exchange, row);
    const int cols = exchange.sink.extent.col;
    Welford<Sum> moments = sum_row(exchange, state, row, team);
    if (norm.centred) {
      moments = team.join(moments);
    } else {
      moments.m2 = team.join(reduction::Sum<Sum>{moments.m2}).value;
    }
    const Sum scale = ptx::reciprocal_sqrt(moments.m2 / cols + Sum(norm.eps));
    if (sizeof(Sum) != sizeof(Out) && norm.wide_weights) {
      scale_row<Sum, kScaled / 4, true>(exchange, at, team, moments.mean, scale);
    } else if (norm.bias) {
      scale_row<Out, kScaled / 2, true>(exchange, at, team, moments.mean, scale);
    } else {
      scale_row<Out, kScaled, false>(exchange, at, team, moments.mean, scale);
    }
  }

  // Writes the thread's share of h, and returns its moments: about zero, unless `centred`.
  DISTMM_DEVICE static Welford<Sum> sum_row(const Exchange& exchange, BlockState& state,
                                            const Row& row, const Team& team) {
    const int thread = team.thread(), stride = team.threads() * N;
    const Norm& norm = exchange.norm;
    const Shard& shard = exchange.shards[row.owner];
    const Coord at = in_sink(exchange, row);
    const int cols = exchange.sink.extent.col;
    const Out* const residual =
        row_of(static_cast<const Out*>(norm.residual), norm.residual_strides, at);
    Out* const h = exchange.sink.address<Out>(at);
    const u8* const slots =
        Source::data(exchange, row.owner) + state.epoch % 2 * shard.buffer_bytes;
    const i64 stride_bytes =
        i64{team.threads() / kLanesPerRow} * shard.extent.row * shard.row_bytes;
    // A warp waits for packets together.
    const int lanes_before = Source::in_packets ? thread % kWarpSize : 0;
    auto moments = Welford<Sum>::identity();
    DISTMM_NO_UNROLL
    for (int first = thread * N; first - lanes_before * N < cols; first += kSummed * stride) {
      const int count = ceil_div(cols - first, stride);
      Words added[kSummed]{};
      DISTMM_UNROLL
      for (int i = 0; i < kSummed; ++i) {
        if (norm.residual && i < count) added[i] = load_words<N>(residual + first + i * stride);
      }
      const Vectors from{slots + shard.offset({row.at.batch, row.at.row, first}, sizeof(Element)),
                         exchange.slot_bytes, stride_bytes, count};
      Bytes16 values[kSummed * Source::slots];
      if (!Source::read(exchange, state, row.owner, from, values)) break;
      DISTMM_UNROLL
      for (int i = 0; i < kSummed; ++i) {
        if (i >= count) break;
        const int col = first + i * stride, inside = lesser(N, cols - col);
        const Finish<Element, Sum, Out, Source::slots, Source::finished> finish(exchange.sink, col);
        Words words = finish(values + i * Source::slots);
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
  DISTMM_DEVICE static void scale_row(const Exchange& exchange, Coord at, const Team& team,
                                      Sum mean, Sum scale) {
    const int thread = team.thread(), stride = team.threads() * N;
    const Norm& norm = exchange.norm;
    const int cols = exchange.sink.extent.col;
    const Out* const h = exchange.sink.address<Out>(at);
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
