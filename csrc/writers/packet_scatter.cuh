// The writer of a small reduction. It is reduce_scatter.cuh with packets in place of TMA stores and
// flags: the warps that hold a tile send it at once, and nothing follows the data.
#pragma once

#include "comm/head_start.cuh"
#include "comm/packet_sender.cuh"
#include "comm/reductions.cuh"
#include "comm/tile_orders.cuh"
#include "epilogue/linear.cuh"
#include "writers/output_writer.cuh"
#include "writers/tile_store.cuh"

namespace distmm {

struct PacketScatterParams {
  Exchange exchange;
};

template <class Protocol>
struct PacketScatter {
  static constexpr bool needs_sync = true;
  static constexpr int num_peers = 1;
  static constexpr bool uses_no_descriptor = true, enters_early = true;
  using Params = PacketScatterParams;
  using Wire = typename Protocol::Wire;

  template <class Stage>
  struct CTiles {
    using Tile = typename Stage::Tile;

    TileStore<Wire, Stage, Tile::cols> store;
    PacketSender<Wire, Protocol::ranks, decltype(store)::cells> sender;
    typename Protocol::State state;
    HeadStart start;

    DISTMM_DEVICE void init() {}
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const Params&) {
    c_tiles.store.put_whole(stage, stage, TimesAlpha{alpha});
    meet<Stage>();  // the whole tile and its addresses precede its stores
    c_tiles.sender.send(Stage::warps, [&](int cell) { return c_tiles.store.cell({}, cell); });
    meet<Stage>();  // which precede the next tile and its addresses
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap*, CTiles<Stage>& c_tiles, Coord tile_coord,
                                 const Shape&, bool, const Params& params) {
    const bool wanted = c_tiles.start.wants_tile(c_tiles.state.block);
    c_tiles.sender.address(params.exchange.shards, c_tiles.state.block.epoch % 2, wanted,
                           [&](int cell) { return c_tiles.store.cell_at(tile_coord, cell); });
    meet<Stage>();
    meet<Stage>();
  }

  template <class Stage>
  DISTMM_DEVICE static RollCall& roll_call(CTiles<Stage>& c_tiles) {
    return c_tiles.state.block.roll;
  }

  template <class Stage>
  DISTMM_DEVICE static bool enter(CTiles<Stage>& c_tiles, const Params& params) {
    c_tiles.start.begin(params.exchange.call, c_tiles.state.block, Stage::Tile::cluster_place());
    return true;
  }

  template <class Stage>
  DISTMM_DEVICE static void collect(CTiles<Stage>& c_tiles, const Params& params) {
    BlockState& block = c_tiles.state.block;
    c_tiles.start.catch_up(params.exchange.call, block, Stage::Tile::cluster_place());
    if (ptx::thread_index() == 0) block.hurry();
    if (c_tiles.start.wait(block)) Protocol::collect(params.exchange, c_tiles.state);
  }

  template <class Stage>
  DISTMM_DEVICE static void leave(CTiles<Stage>& c_tiles, const Params& params) {
    if (c_tiles.state.block.epoch == 0) [[unlikely]]
      return Protocol::skip(params.exchange);
    Protocol::leave(params.exchange, c_tiles.state);
  }

 private:
  // Of the accumulator's warps and the store warp.
  template <class Stage>
  DISTMM_DEVICE static void meet() {
    constexpr int kBarrier = 2;
    ptx::warp_sync();
    ptx::named_barrier_sync(kBarrier, Stage::warps + 1);
  }
};

}  // namespace distmm
