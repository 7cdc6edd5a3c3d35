// The three policies of a matmul whose rows of `a` come from all ranks: an order that starts on
// this rank's rows, a loader that waits for the others, and a local store whose spare warps send.
#pragma once

#include "comm/gather.cuh"
#include "comm/slot_sum.cuh"
#include "gemm/dense_scheduler.cuh"
#include "gemm/loader.cuh"
#include "writers/local_store.cuh"

namespace distmm {

// Goes down the rows from `first_row` on, in units, through all batches at once.
struct ArrivalOrder {
  BandOrder bands;
  int first_row;

  DISTMM_DEVICE Coord at(Coord extent, int index) const {
    const Coord unit = bands.at({1, extent.batch * extent.row, extent.col}, index);
    const u32 batch = u32(unit.row) % extent.batch, row = u32(unit.row) / extent.batch;
    return {int(batch), int((row + first_row) % extent.row), unit.col};
  }
};

struct AllGatherParams {
  Gather gather;
  LocalStoreParams store;
  // With which a failed block finds its tiles.
  ArrivalOrder order;
  Shape shape;
  TensorSink sink;
};

// A tile wholly of this rank's rows reads them where they are; any other reads the workspace.
template <int Ranks>
struct GatherLoader {
  ptx::TensorMap a_map, b_map;
  ptx::TensorMap gathered_maps[2];  // by the epoch's parity
  OperandLayout a, b;
  i64 row_bytes;
  int own_first, own_rows;

  DISTMM_DEVICE bool a_transposed() const { return false; }
  DISTMM_DEVICE bool b_transposed() const { return b.transposed; }

  DISTMM_DEVICE void prefetch() const {
    ptx::tma_prefetch_map(a_map);
    ptx::tma_prefetch_map(b_map);
  }

  template <class CTiles>
  DISTMM_DEVICE TileSource begin_tile(Coord tile, CTiles& c_tiles,
                                      const AllGatherParams& params) const {
    const OperandSource from_b{b_map, b, tile.batch, tile.col};
    const int end = lesser(tile.row + a.lines, params.shape.m);
    if (own_first <= tile.row && tile.row < end && end <= own_first + own_rows) {
      return {{a_map, a, tile.batch, tile.row - own_first}, from_b};
    }
    BlockState& state = c_tiles.state;
    if (ptx::warp_ballot(ptx::load_relaxed_shared(&state.failed)) ||
        !GatherProtocol<Ranks>::wait(params.gather, state.epoch, tile.batch, tile.row * row_bytes,
                                     end * row_bytes, [] { ptx::sleep(64); })) {
      state.fail();  // the block goes on with any rows, and then spoils its tiles
      return {{a_map, a, tile.batch, 0}, from_b};
    }
    ptx::fence_proxy_async_global();  // the peers' plain stores precede TMA's reads
    return {{gathered_maps[state.epoch % 2], a, tile.batch, tile.row}, from_b};
  }
};

template <class Element, int Ranks>
struct AllGatherStore {
  static constexpr bool needs_sync = true;
  static constexpr int num_peers = 1;
  using Params = AllGatherParams;
  using Store = LocalStore<Element>;
  using Protocol = GatherProtocol<Ranks>;

  template <class Stage>
  struct CTiles {
    typename Store::template CTiles<Stage> local;
    BlockState state;
    u32 start;

    DISTMM_DEVICE void init() {
      local.init();
      start = ptx::cycles();
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord tile_coord, const Shape& shape,
                                          float alpha, const Params& params) {
    Store::write_batched(c_tma_ops, c_tiles.local, stage, tile_coord, shape, alpha, params.store);
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile_coord, const Shape& shape, bool last,
                                 const Params& params) {
    Store::send(c_tma_ops, c_tiles.local, tile_coord, shape, last, params.store);
  }

  template <class Stage>
  DISTMM_DEVICE static bool enter(CTiles<Stage>& c_tiles, const Params& params) {
    if (!c_tiles.state.begin(params.gather.call)) {
      spoil<typename Stage::Tile>(params);
      return false;
    }
    Protocol::send_urgent(params.gather, c_tiles.state.epoch);
    return true;
  }

  template <class Stage>
  DISTMM_DEVICE static void collect(CTiles<Stage>& c_tiles, const Params& params) {
    c_tiles.state.hurry_if_store_warp();
    Protocol::collect(params.gather, c_tiles.state, c_tiles.start);
  }

  template <class Stage>
  DISTMM_DEVICE static void leave(CTiles<Stage>& c_tiles, const Params& params) {
    ptx::block_sync();
    if (!c_tiles.state.failed) return;
    ptx::tma_wait_written();
    ptx::fence_proxy_async_global();
    ptx::block_sync();  // TMA's writes precede the NaNs that replace them
    spoil<typename Stage::Tile>(params);
  }

 private:
  template <class Tile>
  DISTMM_DEVICE static void spoil(const Params& params) {
    Protocol::spoil(params.gather);
    for (TileWalk<Tile, ArrivalOrder> walk(params.order, params.shape); !walk.done();
         walk.advance()) {
      const Coord tile = walk.tile();
      DISTMM_NO_UNROLL
      for (int i = ptx::thread_index(); i < Tile::rows * Tile::cols; i += ptx::block_threads()) {
        params.sink.spoil<Element>(
            {tile.batch, tile.row + i / Tile::cols, tile.col + i % Tile::cols});
      }
    }
  }
};

}  // namespace distmm
