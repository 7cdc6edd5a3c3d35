// Hopper's mainloop for trimmed tiles (gemm/trim.cuh). wgmma takes its width as an immediate, so
// the kernel has a loop for each width that ends in the tile's last panel.
//
// Only wgmma's columns come in such small steps. So the host swaps the operands, and this computes
// the product's transpose: its `a` is the weight.
#pragma once

#include "gemm/mainloop_sm90.cuh"
#include "gemm/trimmed_operands_sm90.cuh"

namespace distmm {

// A finished tile, for writers/transposed_store.cuh. A *band* is 16 rows for each warp.
template <class TileType, int Bands>
struct TrimmedAccumulator {
  using Tile = TileType;
  static constexpr int bands = Bands;
  static constexpr int warps = Tile::rows / bands / 16;

  // In wgmma's order: each step has two neighbours in one row, and the two that are 8 rows below.
  const float (&sums)[bands][Tile::cols / 2];
  int steps;
};

template <class Element, class Tile, int Bands = 1>
struct TrimmedMainloopSm90 : MainloopSm90<Element, Tile> {
  static_assert(Tile::trimmed && sizeof(Element) == 2);
  using Accumulator = TrimmedAccumulator<Tile, Bands>;
  using Borrowing = TrimmedMainloopSm90;
  static constexpr int warps = Accumulator::warps;

  template <int Bytes, class Guest>
  using Pipeline = TrimmedPipeline<Tile, warps, Bytes, Guest>;

  template <class Source, LoadWalk Walk>
  DISTMM_DEVICE static void prefetch(const Source& from, const Walk& walk, int end) {
    if (!ptx::elect_one()) return;
    prefetch_weights<Element, Tile::rows, kHopperKBlocks<Tile>>(from.a, walk, end);
    from.b.prefetch(0);
  }

  template <class Shared, LoadWalk Walk, class BeginTile>
  DISTMM_DEVICE static void load(Shared& shared, const Problem& problem, Walk walk,
                                 BeginTile&& begin_tile) {
    TrimmedFetcher<Element, Tile, Shared> fetcher(shared, problem);
    for (walk.start(); !walk.done(); walk.advance()) {
      const auto from = begin_tile(walk.tile());
      const int stages = ptx::redux_max<kWarpSize>(walk.k_range().stages);
      // As for whole tiles, the usual layout has a loop of its own.
      if (from.a.layout.transposed | from.b.layout.transposed) {
        fetcher.load_tile(from, stages);
      } else {
        const OperandLayout a{false, from.a.layout.batched, from.a.layout.lines};
        const OperandLayout b{false, from.b.layout.batched, from.b.layout.lines};
        fetcher.load_tile(decltype(from){from.a.with(a), from.b.with(b)}, stages);
      }
    }
  }

  DISTMM_DEVICE static void lend_registers() {
    if constexpr (kBorrows) ptx::give_registers<kLendersRegisters>();
  }

  template <class Shared, class Loader, SumWalk Walk, class Write>
  DISTMM_DEVICE static void run(Shared& shared, const Loader& loader, Walk walk, Write&& write) {
    if constexpr (kBorrows) ptx::take_registers<kRegisters>();
    walk.start();
    TrimmedReader<Element, Tile, Shared> reader(shared, walk.trim(), loader.b_transposed());
    constexpr bool ahead = warps == 4 || Shared::least_depth > 4;  // as for whole tiles
    // A narrow loop leaves some of the sums as they were. Setting them once keeps those defined.
    Sums sums{};
    for (; !walk.done(); walk.advance()) {
      const Coord tile = walk.tile();
      const Shape shape = walk.shape(tile);
      const int steps = steps_of(tile, shape);
      const int stages = walk.count_stages([&] { reader.wait_filled(); });
      reader.make_uniform();
      if (loader.a_transposed()) {
        if (loader.b_transposed()) {
          at_width<true, true, ahead>(steps, sums, reader, stages);
        } else {
          at_width<true, false, ahead>(steps, sums, reader, stages);
        }
      } else if (loader.b_transposed()) {
        at_width<false, true, ahead>(steps, sums, reader, stages);
      } else {
        at_width<false, false, ahead>(steps, sums, reader, stages);
      }
      DISTMM_UNROLL
      for (auto& band : sums) ptx::pin_registers(band);
      Accumulator accumulator{sums, steps};
      write(accumulator, tile, shape);
    }
  }

 private:
  static constexpr bool kBorrows = Tile::rows * Tile::cols > 128 * 256 && warps == 8;
  static constexpr int kRegisters = 224, kLendersRegisters = 56;
  static constexpr int kMostSteps = Tile::cols / kStepCols, kWidths = kPanelSide / kStepCols;
  using Sums = float[Bands][Tile::cols / 2];

  // Takes the narrowest loop that covers that many steps, of `Widths` from `Least` on.
  template <bool TransposeA, bool TransposeB, bool Ahead, int Least = kMostSteps - kWidths + 1,
            int Widths = kWidths, class Reader>
  DISTMM_DEVICE static void at_width(int steps, Sums& sums, Reader& reader, int stages) {
    constexpr int half = Widths / 2;
    if constexpr (Widths == 1) {
      accumulate<TransposeA, TransposeB, Ahead, Least * kStepCols>(sums, reader, stages);
    } else if (steps < Least + half) {
      at_width<TransposeA, TransposeB, Ahead, Least, half>(steps, sums, reader, stages);
    } else {
      at_width<TransposeA, TransposeB, Ahead, Least + half, half>(steps, sums, reader, stages);
    }
  }

  template <bool TransposeA, bool TransposeB, bool Ahead, int Cols, class Reader>
  DISTMM_DEVICE static void accumulate(Sums& sums, Reader& reader, int stages) {
    using Used = float[Cols / 2];
    if constexpr (Ahead) {
      // Unless the sums are set here, the assembler makes each wgmma wait for the one before.
      DISTMM_UNROLL
      for (auto& band : sums) {
        DISTMM_UNROLL
        for (int i = 0; i < Cols / 2; ++i) band[i] = 0;
        ptx::pin_registers(reinterpret_cast<Used&>(band));
      }
    }
    int before = 0, stage = 0;
    DISTMM_NO_UNROLL
    do {
      typename Reader::Starts starts[Reader::k_blocks];
      DISTMM_UNROLL
      for (int i = 0; i < Reader::k_blocks; ++i) starts[i] = reader.starts(i);
      reader.wait_filled();
      ptx::wgmma_fence();
      DISTMM_UNROLL
      for (int i = 0; i < Reader::k_blocks * Bands; ++i) {
        const int k_block = i / Bands, band = i % Bands;
        const auto from = starts[k_block];
        Reader::template multiply<TransposeA, TransposeB>(
            reinterpret_cast<Used&>(sums[band]),
            {from.a + band * warps / 4 * kPanelBytes / 16, from.b}, 0, 0, stage > 0 || k_block > 0);
      }
      ptx::wgmma_commit();
      const int issued = reader.advance();
      ptx::wgmma_wait<Ahead>();
      if (!Ahead || stage > 0) reader.free(Ahead ? before : issued);
      before = issued;
    } while (++stage < stages);
    if constexpr (Ahead) {
      ptx::wgmma_wait<0>();
      reader.free(before);
    }
  }
};

}  // namespace distmm
