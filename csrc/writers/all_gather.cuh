// The writer of a matmul whose rows of `a` come from all ranks. It is a local store, whose spare
// warps send this rank's rows to the others. It goes with GatherLoader and ArrivalOrder.
#pragma once

#include "comm/gather.cuh"
#include "comm/gather_loader.cuh"
#include "comm/tile_orders.cuh"
#include "gemm/dense_scheduler.cuh"
#include "writers/activated_store.cuh"
#include "writers/list_store.cuh"

namespace distmm {

// `Store` is any writer of `Element`s that has no barrier hooks. If `Scaled`, the rows' block
// scales travel with them.
template <class Element, class Store, int Ranks, bool Scaled>
struct AllGatherStore {
  static_assert(!Store::needs_sync);
  static constexpr bool needs_sync = true;
  static constexpr int num_peers = Store::num_peers;
  static constexpr bool uses_no_descriptor = requires { requires Store::uses_no_descriptor; };
  using Protocol = GatherProtocol<Ranks, Scaled>;

  struct alignas(ptx::TensorMap) Params {
    typename Store::Params store;
    // A block that fails needs these to find its tiles and fill them with NaN.
    ArrivalOrder order;
    Problem problem;
    TensorSink result;  // unless the store has several
    Gather gather;
  };

  template <class Stage>
  struct CTiles {
    typename Store::template CTiles<Stage> local;
    BlockState state;
    u32 start;

    DISTMM_DEVICE void init() { local.init(); }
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
    if constexpr (HasStoreWarp<Store, Stage>) {
      Store::send(c_tma_ops, c_tiles.local, tile_coord, shape, last, params.store);
    }
  }

  template <class Stage>
  DISTMM_DEVICE static RollCall& roll_call(CTiles<Stage>& c_tiles) {
    return c_tiles.state.roll;
  }

  template <class Stage>
  DISTMM_DEVICE static bool enter(CTiles<Stage>& c_tiles, const Params& params) {
    if (ptx::thread_index() == 0) c_tiles.start = ptx::cycles();
    if (c_tiles.state.begin(params.gather.call, Stage::Tile::cluster_place())) return true;
    spoil<typename Stage::Tile>(params, ptx::block_index());
    return false;
  }

  template <class Stage>
  DISTMM_DEVICE static void open(CTiles<Stage>& c_tiles, const Params& params) {
    Protocol::open(params.gather, c_tiles.state);
    regroup();
  }

  template <class Stage>
  DISTMM_DEVICE static void collect(CTiles<Stage>& c_tiles, const Params& params) {
    using Walk = TileWalk<typename Stage::Tile, ArrivalOrder>;
    // The sums depend on the loads of the cluster's other blocks, which may have given up on their
    // rows. A block records that before it loads any, so it shows here.
    if (Stage::Tile::open_cluster && ptx::cluster_blocks() > 1 && Walk::writes() &&
        ptx::warp_index() == 0) {
      if (params.gather.call.has_failed()) c_tiles.state.fail();
    }
    c_tiles.state.hurry_if_store_warp();
    Protocol::collect(params.gather, c_tiles.state, c_tiles.start);
  }

  template <class Stage>
  DISTMM_DEVICE static void leave(CTiles<Stage>& c_tiles, const Params& params) {
    ptx::block_sync();
    if (c_tiles.state.roll.all_present() && !c_tiles.state.failed) return;
    ptx::tma_wait_written();  // TMA's writes precede any NaNs that replace them
    ptx::fence_proxy_async_global();
    c_tiles.state.end(params.gather.call,
                      [&](int block) { spoil<typename Stage::Tile>(params, block); });
  }

 private:
  template <class Tile>
  DISTMM_DEVICE static void spoil(const Params& params, int block) {
    Protocol::spoil(params.gather, block);
    TileWalk<Tile, ArrivalOrder> walk(params.order, params.problem, block);
    if (block % walk.splits() != 0) return;  // it writes no tile
    constexpr bool swapped = Tile::trimmed;
    constexpr int rows = swapped ? Tile::cols : Tile::rows,
                  cols = swapped ? Tile::rows : Tile::cols;
    for (; !walk.done(); walk.advance()) {
      const Coord tile = swapped_if<swapped>(walk.tile());
      const int end = swapped ? walk.shape().n : walk.shape().m;
      if constexpr (kStoresList<Store>) {
        Store::template spoil<rows, cols>(tile, end, params.store);
      } else {
        spoil_box<Element, rows, result_cols(cols)>(
            params.result, {tile.batch, tile.row, result_cols(tile.col)}, end);
      }
    }
  }

  DISTMM_DEVICE static constexpr int result_cols(int cols) {
    if constexpr (requires { Store::Epilogue::result_cols(cols); }) {
      return Store::Epilogue::result_cols(cols);
    } else if constexpr (requires { Store::Epilogue::output_cols(cols); }) {
      return Store::Epilogue::output_cols(cols);
    } else {
      return cols;
    }
  }
};

}  // namespace distmm
