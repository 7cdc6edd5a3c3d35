// The local store for a kernel that computes the product's transpose in trimmed tiles
// (gemm/trimmed_sm90.cuh). A tile's columns are the result's rows.
//
// The accumulator's warps round the tile into a ring of *pieces*, each 32 rows of the result, and
// the store warp sends those. The ring may hold less than a tile, which leaves the operands more.
#pragma once

#include "epilogue/activated.cuh"
#include "gemm/trim.cuh"
#include "ptx/wgmma.cuh"
#include "writers/local_store.cuh"

namespace distmm {

template <class Element, class Activation>
struct TransposedStore {
  static_assert(sizeof(Element) == 2);
  static constexpr bool needs_sync = false;
  // Both describe the result. Their boxes have the rows of a piece, and of a step.
  static constexpr int num_peers = 2;
  using Epilogue = ActivatedEpilogue<Element, Activation>;
  using Params = typename Epilogue::Params;

  static constexpr int kPieceSteps = 4, kPieceRows = kPieceSteps * kStepCols;

  template <class Stage>
  struct CTiles {
    using Tile = typename Stage::Tile;
    static constexpr int cells = Epilogue::result_cols(Tile::rows) / kCellCols<Element>;
    using Piece = SharedCell::Line[cells][kPieceRows];
    // The largest tile leaves room for only three stages of operands anyway.
    static constexpr int room = (Tile::rows * Tile::cols <= 128 * 256 ? 32 : 48) * 1024;
    static constexpr int depth = lesser<int>(Tile::cols / kPieceRows, room / sizeof(Piece));
    static_assert(depth >= 2, "a piece is freed once the next has been sent");
    using Cursor = typename Ring<depth>::Cursor;

    alignas(1024) Piece pieces[depth];
    Ring<depth> ring;
    // For each of the accumulator's warps, and then the store warp.
    struct Place {
      Cursor at;
      u32 tiles;
    } places[Stage::warps + 1];
    typename Epilogue::template Shared<TileShape<Tile::cols, Tile::rows, 1>> epilogue;

    DISTMM_DEVICE void init() {
      ring.init(Stage::warps, 1);
      for (Place& place : places) place = {};
      epilogue.init();
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const Params& params) {
    const int thread = late_thread_index();
    auto& kept = c_tiles.places[ptx::warp_index()];  // uniform, which keeps the mainloop so
    auto place = kept;
    Epilogue::Linear::apply(
        c_tiles.epilogue, stage, alpha, {params.bias}, [&] { return place.tiles; },
        [&](auto&, auto&& finish) {
          DISTMM_UNROLL
          for (int step = 0; step < Stage::Tile::cols / kStepCols; step += kPieceSteps) {
            if (step >= stage.steps) continue;
            c_tiles.ring.wait_freed(place.at);
            put(c_tiles.pieces[place.at.index], stage, step, thread, finish);
            ptx::fence_proxy_async_shared();  // this thread's writes precede TMA's reads
            ptx::warp_sync();
            if (ptx::lane_index() == 0) ptx::mbarrier_arrive(c_tiles.ring.filled[place.at.index]);
            place.at.advance();
          }
        });
    ptx::warp_sync();  // every lane has read the place
    if (ptx::lane_index() == 0) kept = {place.at, place.tiles + 1};
    ptx::warp_sync();
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile, const Shape& shape, bool, const Params& params) {
    const Coord corner = swapped_if<true>(tile);
    const int steps = steps_of(tile, shape);
    Epilogue::fetch(c_tiles.epilogue, corner, {shape.batch, shape.n, shape.m, shape.k}, params);
    const bool sends = ptx::lane_index() == 0;
    auto at = c_tiles.places[Stage::warps].at;
    int sent = -1;
    DISTMM_NO_UNROLL
    for (int first = 0; first < steps; first += kPieceSteps) {
      c_tiles.ring.wait_filled(at);
      const bool whole = first + kPieceSteps <= steps;
      DISTMM_NO_UNROLL
      for (int step = first; step < (whole ? first + 1 : steps); ++step) {
        DISTMM_UNROLL
        for (int i = 0; i < c_tiles.cells; ++i) {
          const SharedCell cell{c_tiles.pieces[at.index][i] + (step - first) * kStepCols};
          const Coord to{corner.batch, corner.row + step * kStepCols,
                         Epilogue::result_cols(corner.col) + i * kCellCols<Element>};
          if (sends && to.col < Epilogue::result_cols(shape.m)) {
            cell.store_by_tma(c_tma_ops[!whole], to, 0);
          }
        }
      }
      ptx::warp_sync();  // every lane has seen the piece before it can be filled again
      if (sends) {
        ptx::tma_commit();
        ptx::tma_wait_read<1>();
        if (sent >= 0) ptx::mbarrier_arrive(c_tiles.ring.freed[sent]);
      }
      sent = at.index;
      at.advance();
    }
    if (sends) {
      ptx::tma_wait_read<0>();
      ptx::mbarrier_arrive(c_tiles.ring.freed[sent]);
      c_tiles.places[Stage::warps].at = at;
    }
    ptx::warp_sync();
  }

 private:
  // Rounds the piece that starts at step `first`, two steps in each instruction.
  template <class Piece, class Stage, class Finish>
  DISTMM_DEVICE static void put(Piece& piece, const Stage& stage, int first, int thread,
                                Finish& finish) {
    static_assert(Stage::bands % Activation::parts == 0, "a gated tile's halves are its bands");
    const int warp = thread / kWarpSize, lane = thread % kWarpSize;
    DISTMM_UNROLL
    for (int band = 0; band < Stage::bands / Activation::parts; ++band) {
      const auto value = [&](int row, int col, int index) {
        const auto input = [&](int part) {
          const Vector<float, 1> sum{stage.sums[band + part][index]};
          return finish(row, col + part * Stage::Tile::rows / 2, sum)[0];
        };
        if constexpr (Activation::parts == 2) return Activation::of(input(0)) * input(1);
        return Activation::of(input(0));
      };
      const int top = (band * Stage::warps + warp) * 16;
      DISTMM_UNROLL
      for (int step = 0; step < kPieceSteps; step += 2) {
        Vector<u32, 4> words;
        DISTMM_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int index = 4 * (first + step) + 2 * i;
          const int row = (first + step + i / 2) * kStepCols + lane % 4 * 2;
          const int col = top + i % 2 * 8 + lane / 4;
          const Vector<float, 2> pair{value(row, col, index), value(row + 1, col, index + 1)};
          words[i] = bit_cast<u32>(ptx::round_vector<Element>(pair));
        }
        const int line = (step + lane / 16) * kStepCols + lane % 8;
        const int byte = (top % kCellCols<Element> + (lane & 8)) * sizeof(Element);
        auto& cell = piece[top / kCellCols<Element>];
        ptx::store_matrices_transposed(&cell[line][SharedCell::swizzled(line, byte)], words);
      }
    }
  }
};

}  // namespace distmm
