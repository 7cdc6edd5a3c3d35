// Derives a kernel's warps and shared memory from its mainloop, its writer and its scheduler.
#pragma once

#include "gemm/dense_scheduler.cuh"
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

template <class MainloopType, class WriterType, template <class> class SchedulerType>
struct BasicConfig {
  using Mainloop = typename detail::Adapted<MainloopType, WriterType::needs_sync>::type;
  using Writer = WriterType;
  using Scheduler = SchedulerType<Mainloop>;
  using Element = typename Mainloop::Element;
  using Tile = typename Mainloop::Tile;
  static constexpr bool scales_blocks = requires { requires Mainloop::Scaling::present; };
  using Scales = TileScales<sizeof(Element) == 1 && !scales_blocks, typename Mainloop::Accumulator>;
  using Accumulator = typename Scales::Accumulator;
  using CTiles = typename Writer::template CTiles<Accumulator>;

  // A writer whose blocks wait for other ranks has work for them too, and shares its roll call.
  static constexpr bool waits_for_peers = requires(CTiles& c_tiles) {
    { Writer::roll_call(c_tiles).has_home() };
  };

  // The mainloop's warps come first, and then any that gather. The last two are the writer's to
  // use, if it needs_sync.
  static constexpr int load_warp = Mainloop::warps + Tile::gathered * kGatherWarps;
  static constexpr int store_warp = load_warp + 1;
  static constexpr int threads = (store_warp + 3) * kWarpSize;

  struct Scheduling {
    Scheduler scheduler;
    RollCall own_roll;
  };

  // The operands get all the shared memory that the writer and the scales leave.
  static constexpr int shared_limit = 227 * 1024;
  static constexpr int taken = sizeof(CTiles) + ceil_div(Scales::bytes, 1024) * 1024;
  using Pipeline = typename Mainloop::template Pipeline<shared_limit - taken, Scheduling>;

  // As a base, scales that are empty take no room.
  struct Shared : Scales {
    Pipeline pipeline;
    CTiles c_tiles;

    DISTMM_DEVICE Scales& scales() { return *this; }
    DISTMM_DEVICE Scheduler& scheduler() { return pipeline.guest.scheduler; }
    DISTMM_DEVICE RollCall& roll() {
      if constexpr (waits_for_peers) {
        return Writer::roll_call(c_tiles);
      } else {
        return pipeline.guest.own_roll;
      }
    }
  };
  static_assert(sizeof(Shared) <= shared_limit);
};

// The configuration for a dense product.
template <class Mainloop, class Writer>
struct Config : BasicConfig<Mainloop, Writer, DenseScheduler> {};

}  // namespace distmm
