// Sends each tile to the ranks that own it, and collects what the other ranks send here: the writer
// of every reduction in comm/reductions.cuh. docs/architecture.md tells the protocol.
#pragma once

#include "comm/reductions.cuh"
#include "gemm/tile_order.cuh"
#include "writers/output_writer.cuh"
#include "writers/pacer.cuh"
#include "writers/tile_store.cuh"

namespace distmm {

// Deals the units along the scattered axis to the owners in turn. Each wave of tiles then loads all
// links evenly, and brings every owner whole sums to finish while the next wave is computed.
struct OwnerOrder {
  BandOrder bands;
  int axis;  // 0, 1, 2: batch, rows, columns
  int owners;
  // A wave may not span several batches, so along that axis each rank starts at another owner.
  int first_batch;

  DISTMM_DEVICE Coord at(Coord extent, int index) const {
    Coord unit = bands.at(extent, index);
    if (axis == 0) unit.batch = (deal(unit.batch, extent.batch) + first_batch) % extent.batch;
    if (axis == 1) unit.row = deal(unit.row, extent.row);
    if (axis == 2) unit.col = deal(unit.col, extent.col);
    return unit;
  }

 private:
  DISTMM_DEVICE int deal(u32 turn, u32 units) const {
    const u32 owner = turn % owners;
    return owner * (units / owners) + lesser(owner, units % owners) + turn / owners;
  }
};

struct ReduceScatterParams {
  Exchange exchange;
  Pace pace;
};

template <class Protocol>
struct ReduceScatter {
  static constexpr int Ranks = Protocol::ranks;
  static constexpr bool needs_sync = true;
  static constexpr int num_peers = Ranks;
  using Params = ReduceScatterParams;

  template <class Stage>
  struct CTiles {
    TileStore<typename Protocol::Wire, Stage> store;
    Pacer<decltype(store)::cells> pacer;
    typename Protocol::State state;

    DISTMM_DEVICE void init() {
      store.init();
      pacer.init();
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const Params&) {
    if (ptx::thread_index() == 0) c_tiles.pacer.note_tile();
    c_tiles.store.put(stage, [&](int, int, auto fragment) { return scaled(fragment, alpha); });
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile_coord, const Shape&, bool last, const Params& params) {
    auto& store = c_tiles.store;
    const Shard* shards = params.exchange.shards;
    const u64 epoch = c_tiles.state.block.epoch;
    typename decltype(c_tiles.pacer)::Schedule times;
    store.template send<Ranks>(c_tma_ops, shards, epoch % 2, tile_coord, [&](int cell) {
      if (cell == 0) times = c_tiles.pacer.schedule(params.pace, last);
      times.wait_turn(cell);
    });
    if (ptx::lane_index() == 0) {
      ptx::tma_wait_written();          // the tile is in the owner's memory, not merely read
      ptx::fence_proxy_async_global();  // TMA's writes precede this thread's later accesses
    }
    ptx::warp_sync();  // those, and each lane's plain stores, precede every lane's flag
    // Flags that one instruction releases share one fence.
    DISTMM_NO_UNROLL
    for (int i = ptx::lane_index(); i < Ranks * store.cells; i += kWarpSize) {
      Protocol::publish(params.exchange, i / store.cells,
                        store.cell_at(tile_coord, i % store.cells), epoch);
    }
    ptx::warp_sync();  // lane 0 may have no flag of its own to time
    if (ptx::lane_index() == 0) c_tiles.pacer.note_landing(params.pace, times);
    ptx::warp_sync();
  }

  template <class Stage>
  DISTMM_DEVICE static bool enter(CTiles<Stage>& c_tiles, const Params& params) {
    return Protocol::enter(params.exchange, c_tiles.state);
  }

  template <class Stage>
  DISTMM_DEVICE static void collect(CTiles<Stage>& c_tiles, const Params& params) {
    c_tiles.state.block.hurry_if_store_warp();
    Protocol::collect(params.exchange, c_tiles.state);
  }

  template <class Stage>
  DISTMM_DEVICE static void leave(CTiles<Stage>& c_tiles, const Params& params) {
    Protocol::leave(params.exchange, c_tiles.state);
  }
};

}  // namespace distmm
