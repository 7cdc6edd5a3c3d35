// The store code that the built-in writers share. The mainloop's warps round a tile into shared
// memory and go on to the next; the store warp hands it, cell by cell, to the peers that own it.
#pragma once

#include "comm/shard.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/convert.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

namespace distmm {

// Holds one tile, as slabs that are one cell wide and are handed over one by one.
template <class Element, class Stage>
class TileStore {
 public:
  using Tile = typename Stage::Tile;
  static constexpr int cell_cols = kCellCols<Element>;
  static constexpr int cells_down = Tile::rows / kCellRows;
  static constexpr int slabs = Tile::cols / cell_cols;
  static constexpr int cells = cells_down * slabs;

  DISTMM_DEVICE void init() {
    ring_.init(Stage::warps, 1);
    sent_ = 0;
    for (u32& tiles : put_) tiles = 0;
  }

  DISTMM_DEVICE static Coord cell_at(Coord tile, int cell) {
    return {tile.batch, tile.row + cell % cells_down * kCellRows,
            tile.col + cell / cells_down * cell_cols};
  }

  // On the mainloop's warps: how many tiles this warp has put.
  DISTMM_DEVICE u32 tiles_put() const { return put_[ptx::thread_index() / kWarpSize]; }

  // On the mainloop's warps: stores `finish(row, col, fragment)` for each fragment of the stage.
  template <class Finish>
  DISTMM_DEVICE void put(Stage& stage, Finish&& finish) {
    put_from<0>(stage, next_tile(put_[ptx::thread_index() / kWarpSize]), finish);
  }

  // On the store warp: sends the tile to each of `Peers` shards that it touches, and calls
  // `wait_turn(cell)` when each cell is ready to go. Returns once shared memory has been read; lane
  // 0's writes may be in flight.
  template <int Peers, class WaitTurn>
  DISTMM_DEVICE void send(const ptx::TensorMap* c_tma_ops, const Shard* shards, int buffer,
                          Coord tile, WaitTurn&& wait_turn) {
    Cursor at = next_tile(sent_);
    DISTMM_NO_UNROLL
    for (int slab = 0; slab < slabs; ++slab, at.advance()) {
      ring_.wait_filled(at);
      DISTMM_NO_UNROLL
      for (int i = 0; i < cells_down; ++i) {
        wait_turn(slab * cells_down + i);
        send_cell<Peers>(c_tma_ops, shards, buffer, slabs_[at.index] + i * kCellRows,
                         cell_at(tile, slab * cells_down + i));
      }
      ptx::warp_sync();  // every lane's plain reads precede the slab's release
      if (ptx::lane_index() == 0) {
        ptx::tma_commit();
        ptx::tma_wait_read<1>();
        if (slab > 0) ptx::mbarrier_arrive(ring_.freed[slab - 1]);
      }
    }
    if (ptx::lane_index() == 0) {
      ptx::tma_wait_read<0>();
      ptx::mbarrier_arrive(ring_.freed[slabs - 1]);
    }
    ptx::warp_sync();
  }

 private:
  using Line = u8[kCellBytes];
  using Cursor = typename Ring<slabs>::Cursor;

  // Where the 128-byte swizzle puts a byte of a line.
  DISTMM_DEVICE static int swizzled(int row, int byte) { return byte ^ (row & 7) * 16; }

  // Counts a tile for this warp, and returns the place of its first slab.
  DISTMM_DEVICE static Cursor next_tile(u32& tiles) {
    const u32 before = tiles;
    ptx::warp_sync();
    if (ptx::lane_index() == 0) tiles = before + 1;
    return {0, before % 2};
  }

  // Rounding a run of columns before storing any lets `finish` read shared memory without waiting
  // for a store each time. More warps leave each fewer registers.
  static constexpr int kRunCols = Stage::warps > 8 ? 16 : 32;

  template <int First, class Finish>
  DISTMM_DEVICE void put_run(Stage& stage, int slab, Finish& finish) {
    using Words = Vector<u32, Stage::fragment_cols * sizeof(Element) / 4>;
    static_assert(sizeof(Words) <= 16, "a fragment fits one unit of the swizzle");
    constexpr int count = Tile::rows * kRunCols / (Stage::warps * kWarpSize * Stage::fragment_cols);
    Words words[count];
    int offsets[count];
    int i = 0;
    stage.template for_each_fragment<First, kRunCols>([&](int row, int col, auto fragment) {
      const int byte = (col - First / cell_cols * cell_cols) * sizeof(Element);
      words[i] = bit_cast<Words>(ptx::round_vector<Element>(finish(row, col, fragment)));
      offsets[i++] = row * kCellBytes + swizzled(row, byte);
    });
    if constexpr (sizeof(Element) == 2 && requires { Stage::stores_four; }) {
      DISTMM_UNROLL
      for (i = 0; i < count; i += 4) {
        const Vector<u32, 4> four{words[i][0], words[i + 1][0], words[i + 2][0], words[i + 3][0]};
        stage.store_four(four, [&](u32 row, u32 col) {
          return &slabs_[slab][row][swizzled(row, (First % cell_cols + 4 * i + col) * 2)];
        });
      }
    } else {
      DISTMM_UNROLL
      for (i = 0; i < count; ++i) {
        *reinterpret_cast<Words*>(reinterpret_cast<u8*>(slabs_[slab]) + offsets[i]) = words[i];
      }
    }
    if constexpr ((First + kRunCols) % cell_cols) put_run<First + kRunCols>(stage, slab, finish);
  }

  template <int Slab, class Finish>
  DISTMM_DEVICE void put_from(Stage& stage, Cursor at, Finish& finish) {
    ring_.wait_freed(at);
    put_run<Slab * cell_cols>(stage, at.index, finish);
    if constexpr (Slab + 1 == slabs) stage.release();
    ptx::fence_proxy_async_shared();  // this thread's writes precede TMA's reads
    ptx::warp_sync();
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(ring_.filled[at.index]);
    if constexpr (Slab + 1 < slabs) {
      at.advance();
      put_from<Slab + 1>(stage, at, finish);
    }
  }

  template <int Peers>
  DISTMM_DEVICE static void send_cell(const ptx::TensorMap* c_tma_ops, const Shard* shards,
                                      int buffer, const Line* lines, Coord cell) {
    for_each_owner<Element, Peers>(shards, cell, [&](int peer) {
      const Shard& shard = shards[peer];
      const Coord to = shard.in_panel(shard.local(cell));
      // TMA clips what overhangs a shard's end, but can't start before its beginning.
      if (Peers == 1 || to.row >= 0) {
        if (ptx::lane_index() == 0) {
          ptx::tma_store(c_tma_ops[peer], lines, to.col, to.row, to.batch, buffer);
        }
      } else {
        copy_cell<Element>(shard, buffer, cell, [&](int row, int byte) {
          return *reinterpret_cast<const Bytes16*>(&lines[row][swizzled(row, byte)]);
        });
      }
    });
  }

  alignas(1024) Line slabs_[slabs][Tile::rows];
  Ring<slabs> ring_;
  u32 put_[Stage::warps];  // tiles so far, for each warp
  u32 sent_;
};

template <int N>
DISTMM_DEVICE Vector<float, N> scaled(Vector<float, N> fragment, float alpha) {
  DISTMM_UNROLL
  for (int i = 0; i < N; ++i) fragment[i] *= alpha;
  return fragment;
}

}  // namespace distmm
