// Hopper's mainloop for trimmed tiles (gemm/trim.cuh). wgmma takes its width as an immediate, so
// the kernel has a loop for each width that ends in the tile's last panel.
//
// Only wgmma's columns come in such small steps. So the host swaps the operands, and this computes
// the product's transpose: its `a` is the weight.
#pragma once

#include "gemm/mainloop_sm90.cuh"
#include "gemm/spread_sum.cuh"

namespace distmm {

// A finished tile, for writers/transposed_store.cuh. A *band* is 16 rows for each warp.
template <class TileType>
struct TrimmedAccumulator {
  using Tile = TileType;
  static constexpr int bands = Tile::rows > 192 ? 2 : 1;
  static constexpr int warps = Tile::rows / bands / 16;

  // In wgmma's order: each step has two neighbours in one row, and the two that are 8 rows below.
  const float (&sums)[bands][Tile::cols / 2];
  Steps steps;  // those that this block writes
};

// It loads as the mainloop for whole tiles does.
template <class Element, class Tile>
struct TrimmedMainloopSm90 : MainloopSm90<Element, Tile> {
  static_assert(Tile::trimmed && Tile::cluster == 1 && sizeof(Element) == 2);
  using Accumulator = TrimmedAccumulator<Tile>;
  using Borrowing = TrimmedMainloopSm90;
  using MainloopSm90<Element, Tile>::stage_k;
  static constexpr int warps = Accumulator::warps;

  template <int Bytes, class Guest>
  struct Pipeline {
    using Stage = KBlock<Tile>[kHopperKBlocks<Tile>];
    static constexpr int depth = (Bytes - alignof(Stage)) / int{sizeof(Stage)};

    Stage stages[depth];
    Ring<depth> ring;
    SpreadSum<warps, Accumulator::bands> split_sum;
    Guest guest;

    DISTMM_DEVICE void init() {
      ring.init(1, warps);
      if constexpr (Tile::splits_k) split_sum.init();
    }
  };

  // The launch before may still be running, so memory has time to fetch several stages of `a`.
  template <class Source, LoadWalk Walk>
  DISTMM_DEVICE static void prefetch(const Source& from, const Walk& walk, bool) {
    if (!ptx::elect_one()) return;
    const int k = walk.shape().k;
    int first = walk.split() * stage_k;
    DISTMM_NO_UNROLL
    for (int stage = 0; stage < kEarlyStages && first < k;
         ++stage, first += walk.splits() * stage_k) {
      DISTMM_UNROLL
      for (int i = 0; i < kHopperKBlocks<Tile>; ++i) {
        from.a.template prefetch<Tile::rows / kPanelSide>(first + i * kKBlockElements<Element>);
      }
      if (stage == 0) from.b.prefetch(first);
    }
  }

  DISTMM_DEVICE static void lend_registers() {
    if constexpr (kBorrows) ptx::give_registers<kLendersRegisters>();
  }

  template <class Shared, class Loader, SumWalk Walk, class Write>
  DISTMM_DEVICE static void run(Shared& shared, const Loader& loader, Walk walk, Write&& write) {
    if constexpr (kBorrows) ptx::take_registers<kRegisters>();
    walk.start();
    OperandReader<Element, Tile, Shared> reader(shared);
    constexpr bool ahead = warps == 4 || Shared::depth > 4;  // as for whole tiles
    // A narrow loop leaves some of the sums as they were. Setting them once keeps those defined.
    Sums sums{};
    for (u32 turn = 0; !walk.done(); walk.advance(), ++turn) {
      const Coord tile = walk.tile();
      const Shape shape = walk.shape();
      const TileSteps<Tile> steps(tile, shape);
      const int stages = walk.count_stages([&] { reader.wait_filled(); });
      reader.make_uniform();
      if (loader.a_transposed()) {
        if (loader.b_transposed()) {
          at_width<true, true, ahead>(steps.all, sums, reader, stages);
        } else {
          at_width<true, false, ahead>(steps.all, sums, reader, stages);
        }
      } else if (loader.b_transposed()) {
        at_width<false, true, ahead>(steps.all, sums, reader, stages);
      } else {
        at_width<false, false, ahead>(steps.all, sums, reader, stages);
      }
      DISTMM_UNROLL
      for (auto& band : sums) ptx::pin_registers(band);
      if constexpr (Tile::splits_k) {
        if (walk.splits() > 1) shared.split_sum.add_up(sums, shared.stages, steps, turn);
      }
      Accumulator accumulator{sums, steps.own()};
      write(accumulator, tile, shape);
    }
  }

 private:
  static constexpr int kBands = Accumulator::bands;
  static constexpr bool kBorrows = Tile::rows * Tile::cols > 128 * 256;
  static constexpr int kRegisters = warps == 8 ? 224 : 152, kLendersRegisters = 56;
  static constexpr int kEarlyStages = 4;
  static constexpr int kMostSteps = Tile::cols / kStepCols, kWidths = kPanelSide / kStepCols;
  using Sums = float[kBands][Tile::cols / 2];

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
      const auto from = reader.starts();
      reader.wait_filled();
      ptx::wgmma_fence();
      DISTMM_UNROLL
      for (int i = 0; i < Reader::k_blocks * kBands; ++i) {
        const int k_block = i / kBands, band = i % kBands;
        Reader::template multiply<TransposeA, TransposeB>(
            reinterpret_cast<Used&>(sums[band]),
            {from.a + band * warps / 4 * kPanelBytes / 16, from.b}, k_block, 0,
            stage > 0 || k_block > 0);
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
