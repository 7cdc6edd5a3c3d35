// Sends a reduce-scatter's partials as e4m3, with a scale for each 128 columns of a row.
//
// A scale is a power of two. It travels as a float's exponent, in one byte, and applying it rounds
// nothing. It brings its block's largest magnitude to between 128 and 256, where e4m3 ends at 448.
#pragma once

#include "comm/peers.cuh"
#include "writers/across_lanes.cuh"

namespace fp8_partials {

using namespace distmm;

// A cell of e4m3 is 64 rows of one block each.
constexpr int kRows = 64, kBlock = 128;
using Exponents = Vector<u8, kRows>;

DISTMM_DEVICE float power_of_two(u32 exponent) { return bit_cast<float>(exponent << 23); }

template <class Reduction>
struct Fp8Partials : PeerWriter<Reduction, e4m3, Exponents> {
  using Base = PeerWriter<Reduction, e4m3, Exponents>;
  using Params = typename Base::Params;
  static_assert(Base::cell_rows == kRows && Base::cell_cols == kBlock);

  template <class Stage>
  struct CTiles : Base::template CTiles<Stage> {
    Exponents cells[Stage::Tile::rows / kRows][Stage::Tile::cols / kBlock];
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord tile, const Shape& shape, float alpha,
                                          const Params&) {
    // Values past the last column mean nothing. fmaxf passes over a NaN, which e4m3 can carry.
    const int cols = shape.n - tile.col;
    const auto magnitude = [&](int, int col, auto fragment) {
      float most = 0;
      DISTMM_UNROLL
      for (int i = 0; i < fragment.size; ++i) {
        if (col + i < cols) most = fmaxf(most, fabsf(fragment[i]));
      }
      return most;
    };
    const auto largest =
        reduce_rows<kBlock>(stage, 0.0f, magnitude, [](float x, float y) { return fmaxf(x, y); });

    Base::put(c_tiles, stage, [&](int row, int col, auto fragment) {
      const u32 exponent = greater(bit_cast<u32>(largest(row, col) * fabsf(alpha)) >> 23, 8u) - 7;
      if (col % kBlock == 0) c_tiles.cells[row / kRows][col / kBlock][row % kRows] = exponent;
      DISTMM_UNROLL
      for (int i = 0; i < fragment.size; ++i) {
        fragment[i] = fragment[i] * alpha * power_of_two(254 - exponent);
      }
      return fragment;
    });
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile, const Shape&, bool last, const Params& params) {
    typename Base::template Sender<Stage> sender(c_tiles, tile, last, params);
    sender.store(c_tma_ops, [&](int row, int col, Exponents& on_owner) {
      // One instruction for all of them, so that they cross the link as one write.
      using Quarters = Vector<u32, 4>[4];
      const int lane = ptx::thread_index() % kWarpSize;
      const auto& own = reinterpret_cast<const Quarters&>(c_tiles.cells[row / kRows][col / kBlock]);
      if (lane < 4) reinterpret_cast<Quarters&>(on_owner)[lane] = own[lane];
    });
    sender.flag();
  }

  template <class Stage>
  DISTMM_DEVICE static void collect(CTiles<Stage>& c_tiles, const Params& params) {
    Base::receive(c_tiles, params, [](const typename Base::Arrival& arrival) {
      Vector<float, Base::Arrival::size> sum{};
      DISTMM_UNROLL
      for (int rank = 0; rank < Base::num_peers; ++rank) {
        const float scale = power_of_two(arrival.extra(rank)[arrival.at.row % kRows]);
        const auto values = arrival.values(rank);
        DISTMM_UNROLL
        for (int i = 0; i < sum.size; ++i) sum[i] += values[i] * scale;
      }
      return sum;
    });
  }
};

}  // namespace fp8_partials
