// The writer of every reduction in comm/reductions.cuh. It joins three parts: alpha as the
// epilogue, the owners' slots as the destination, and a protocol that flags what is sent and
// collects what the other ranks send here.
#pragma once

#include "comm/reductions.cuh"
#include "comm/tile_orders.cuh"
#include "comm/tile_sender.cuh"
#include "epilogue/linear.cuh"
#include "writers/output_writer.cuh"
#include "writers/peer_destination.cuh"
#include "writers/tile_store.cuh"

namespace distmm {

struct ReduceScatterParams {
  Exchange exchange;
  Pace pace;
};

template <class Protocol>
struct ReduceScatter {
  static constexpr bool needs_sync = true;
  static constexpr int num_peers = Protocol::ranks;
  using Params = ReduceScatterParams;
  using Wire = typename Protocol::Wire;

  template <class Stage>
  struct CTiles {
    TileStore<Wire, Stage, Stage::Tile::cols> store;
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
    c_tiles.store.put(stage, stage, TimesAlpha{alpha});
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile_coord, const Shape&, bool last, const Params& params) {
    auto& store = c_tiles.store;
    TileSender<Protocol, decltype(c_tiles.store)::cells> sender(c_tiles.pacer, params.pace,
                                                                c_tiles.state.block, last);
    const PeerDestination<Wire, num_peers> owners{c_tma_ops, params.exchange.shards,
                                                  sender.buffer()};
    store.send(tile_coord, owners, [&](int cell) { sender.wait_turn(cell); });
    sender.publish(params.exchange, [&](int cell) { return store.cell_at(tile_coord, cell); });
  }

  template <class Stage>
  DISTMM_DEVICE static RollCall& roll_call(CTiles<Stage>& c_tiles) {
    return c_tiles.state.block.roll;
  }

  template <class Stage>
  DISTMM_DEVICE static bool enter(CTiles<Stage>& c_tiles, const Params& params) {
    return Protocol::enter(params.exchange, c_tiles.state, Stage::Tile::cluster_place());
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
