// The local store for a kernel that computes the product's transpose in trimmed tiles
// (gemm/trimmed_sm90.cuh). A tile's columns are the result's rows.
//
// The accumulator's warps round the tile into *pieces*, each 32 rows of the result, and the store
// warp sends those. There may be room for less than a tile, which leaves the operands more.
#pragma once

#include "epilogue/activated.cuh"
#include "gemm/trim.cuh"
#include "ptx/wgmma.cuh"
#include "writers/local_store.cuh"

namespace distmm {

// If `Narrows`, a tile may end within its last cell.
template <class Element, class Activation, bool Narrows>
struct TransposedStore {
  static_assert(sizeof(Element) == 2);
  static constexpr bool needs_sync = false;
  // All describe the result, in pairs whose boxes have the rows of a piece and of a step. The last
  // pair is for a tile's last cell.
  static constexpr int num_peers = Narrows ? 4 : 2;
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
    static constexpr int count = Tile::cols / kPieceRows;
    static constexpr int depth = lesser<int>(count, room / sizeof(Piece));
    static_assert(depth >= 2, "a piece is freed once the next has been sent");

    alignas(1024) Piece pieces[depth];
    // Each has one phase for each tile, whether or not the tile reaches that piece.
    ptx::Mbarrier filled[count];
    ptx::Mbarrier freed[count - depth + 1];  // the pieces whose room is used again, and then all
    u32 tiles[Stage::warps + 1];  // so far, for each of the accumulator's warps and the store warp
    typename Epilogue::template Shared<TileShape<Tile::cols, Tile::rows, 1>> epilogue;

    DISTMM_DEVICE void init() {
      for (ptx::Mbarrier& barrier : filled) ptx::mbarrier_init(barrier, Stage::warps);
      for (ptx::Mbarrier& barrier : freed) ptx::mbarrier_init(barrier, 1);
      for (u32& turn : tiles) turn = 0;
      epilogue.init();
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const Params& params) {
    constexpr int count = CTiles<Stage>::count, depth = CTiles<Stage>::depth;
    const int thread = late_thread_index();
    u32& tiles = c_tiles.tiles[ptx::warp_index()];  // uniform, which keeps the mainloop so
    const u32 turn = tiles;
    if (turn > 0) wait_or_trap(c_tiles.freed[count - depth], (turn - 1) % 2);
    Epilogue::Linear::apply(
        c_tiles.epilogue, stage, alpha, {params.bias}, [&] { return turn; },
        [&](auto&, auto&& finish) {
          DISTMM_UNROLL
          for (int i = 0; i < count; ++i) {
            if (i >= depth) wait_or_trap(c_tiles.freed[i - depth], turn % 2);
            if (i * kPieceSteps < stage.steps) {
              put(c_tiles.pieces[i % depth], stage, i * kPieceSteps, thread, finish);
            }
            ptx::warp_sync();  // every lane's writes precede the arrival
            if (ptx::lane_index() == 0) ptx::mbarrier_arrive(c_tiles.filled[i]);
          }
        });
    ptx::warp_sync();  // without this, the assembler serialises the wgmmas of one kernel
    if (ptx::lane_index() == 0) tiles = turn + 1;
    ptx::warp_sync();
  }

  // A lone lane takes some 7 cycles for an instruction, and a launch ends with these. So they are
  // unrolled, and commit only where a piece's room is needed.
  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile, const Shape& shape, bool, const Params& params) {
    constexpr int count = CTiles<Stage>::count, depth = CTiles<Stage>::depth;
    const Coord corner = swapped_if<true>(tile);
    const int steps = steps_of(tile, shape);
    Epilogue::fetch(c_tiles.epilogue, corner, {shape.batch, shape.n, shape.m, shape.k}, params);
    // With an elected lane, the compiler needs no loop to make TMA's operands uniform.
    if (ptx::elect_one()) {
      const u32 turn = c_tiles.tiles[Stage::warps]++;
      const int col = Epilogue::result_cols(corner.col), end = Epilogue::result_cols(shape.m);
      const auto store = [&](const auto& piece, int first, int step, int map) {
        DISTMM_UNROLL
        for (int i = 0; i < c_tiles.cells; ++i) {
          const SharedCell cell{piece[i] + step * kStepCols};
          const Coord to{corner.batch, corner.row + (first + step) * kStepCols,
                         col + i * kCellCols<Element>};
          const int pair = i + 1 < c_tiles.cells ? 0 : num_peers - 2;
          if (i == 0 || to.col < end) cell.store_by_tma(c_tma_ops[pair + map], to, 0);
        }
      };
      DISTMM_UNROLL
      for (int i = 0; i < count; ++i) {
        const int first = i * kPieceSteps;
        wait_or_trap(c_tiles.filled[i], turn % 2);
        ptx::fence_proxy_async_shared();  // the other warps' writes precede TMA's reads
        if (first + kPieceSteps <= steps) {
          store(c_tiles.pieces[i % depth], first, 0, 0);
        } else {
          DISTMM_NO_UNROLL
          for (int step = 0; first + step < steps; ++step) {
            store(c_tiles.pieces[i % depth], first, step, 1);
          }
        }
        if (count == depth || i > count - depth) continue;
        ptx::tma_commit();
        if (i == 0) continue;
        ptx::tma_wait_read<1>();
        ptx::mbarrier_arrive(c_tiles.freed[i - 1]);
      }
      ptx::tma_commit();
      ptx::tma_wait_read<0>();
      ptx::mbarrier_arrive(c_tiles.freed[count - depth]);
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
