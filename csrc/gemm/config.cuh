// Derives a kernel's warps and shared memory from its mainloop and its writer.
#pragma once

#include "gemm/scales.cuh"
#include "writers/output_writer.cuh"

namespace distmm {

namespace detail {

// A writer's barrier hooks need every warp's registers. Without them a mainloop may borrow some.
template <class Mainloop, bool NeedsSync>
struct Adapted {
  using type = Mainloop;
};
template <class Mainloop>
  requires requires { typename Mainloop::Borrowing; }
struct Adapted<Mainloop, false> {
  using type = typename Mainloop::Borrowing;
};

}  // namespace detail

template <class MainloopType, class WriterType, bool Relays = false>
struct Config {
  using Mainloop = typename detail::Adapted<MainloopType, WriterType::needs_sync>::type;
  using Writer = WriterType;
  using Element = typename Mainloop::Element;
  using Tile = typename Mainloop::Tile;
  using Scales = TileScales<Element, typename Mainloop::Stage>;
  using Stage = typename Scales::Stage;
  using CTiles = typename Writer::template CTiles<Stage>;

  // Whether it heeds gemm/relay.cuh. That costs every tile a little, so it makes another kernel.
  static constexpr bool relays = Relays;
  static_assert(!Relays || requires { requires Mainloop::may_relay; });

  // The mainloop's warps come first. Two more are the writer's to use, if it needs_sync.
  static constexpr int load_warp = Mainloop::warps;
  static constexpr int store_warp = load_warp + 1;
  static constexpr int threads = (store_warp + 3) * kWarpSize;

  // The operands get all the shared memory that the writer and the scales leave.
  static constexpr int shared_limit = 227 * 1024;
  static constexpr int taken = sizeof(CTiles) + ceil_div(Scales::bytes, 1024) * 1024;
  using Pipeline = typename Mainloop::template Pipeline<shared_limit - taken>;

  // As a base, scales that are empty take no room.
  struct Shared : Scales {
    Pipeline pipeline;
    CTiles c_tiles;

    DISTMM_DEVICE Scales& scales() { return *this; }
  };
  static_assert(sizeof(Shared) <= shared_limit);
};

}  // namespace distmm
