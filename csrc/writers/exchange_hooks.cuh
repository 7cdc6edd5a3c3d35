// The barrier hooks of a writer that takes part in a reduction of comm/reductions.cuh.
#pragma once

#include "comm/reductions.cuh"
#include "comm/tile_orders.cuh"

namespace distmm {

// The writer's `CTiles` has the protocol's `state`, and its `Params` an `exchange`.
template <class Protocol>
struct ExchangeHooks {
  static constexpr bool needs_sync = true;

  template <class CTiles>
  DISTMM_DEVICE static RollCall& roll_call(CTiles& c_tiles) {
    return c_tiles.state.block.roll;
  }

  template <class CTiles, class Params>
  DISTMM_DEVICE static bool enter(CTiles& c_tiles, const Params& params) {
    return Protocol::enter(params.exchange, c_tiles.state, CTiles::Tile::cluster_place());
  }

  template <class CTiles, class Params>
  DISTMM_DEVICE static void leave(CTiles& c_tiles, const Params& params) {
    Protocol::leave(params.exchange, c_tiles.state);
  }
};

}  // namespace distmm
