// The persistent, warp-specialised matmul. It names no concrete mainloop, loader, scheduler or
// writer: a generated stub joins them.
#pragma once

#include "gemm/config.cuh"
#include "gemm/loader.cuh"
#include "gemm/problem.cuh"
#include "gemm/scheduler.cuh"
#include "ptx/launch.cuh"
#include "ptx/sync.cuh"

namespace distmm {

template <int Peers>
struct CTmaOps {
  ptx::TensorMap maps[Peers];
};

namespace detail {

// Whether a writer has no `enter`, or one that touches no global memory and skips no launch.
template <class Writer>
constexpr bool kEntersEarly = !Writer::needs_sync || requires { requires Writer::enters_early; };

// A thread makes barriers one by one, slowly enough to delay the first loads. So three share that.
template <class Config, class Loader>
DISTMM_DEVICE void set_up(typename Config::Shared& shared, const Loader& loader,
                          const ptx::TensorMap* c_tma_ops) {
  // A chain of tests for equality would become a jump table, whose load takes longer.
  const int thread = ptx::thread_index();
  if (thread < 3 * kWarpSize) {
    if (thread % kWarpSize == 0) {
      if (thread < kWarpSize) {
        shared.c_tiles.init();
      } else if (thread < 2 * kWarpSize) {
        shared.pipeline.init();
      } else {
        shared.scales().init();
        shared.scheduler().init();
      }
      ptx::fence_mbarrier_init();       // the barriers exist before another block signals them
      ptx::fence_proxy_async_shared();  // and before TMA does
    }
  } else if (thread == Config::load_warp * kWarpSize) {
    loader.prefetch();
  }
  if (thread == Config::store_warp * kWarpSize) {
    constexpr bool unused = requires { requires Config::Writer::uses_no_descriptor; };
    for (int peer = 0; peer < Config::Writer::num_peers && !unused; ++peer) {
      ptx::tma_prefetch_map(c_tma_ops[peer]);
    }
  }
}

// The block's first barrier. Returns false if the writer skips the launch.
template <class Config, bool Early, class Order>
DISTMM_DEVICE bool enter(typename Config::Shared& shared, const Problem& problem,
                         const Order& order, const typename Config::Writer::Params& params) {
  using Writer = typename Config::Writer;
  if (!Config::waits_for_peers && ptx::thread_index() == 3 * kWarpSize) {
    // A writer's hooks may end a block early, or count on its fixed share of the tiles.
    shared.roll().open(Writer::needs_sync ? nullptr : problem.queues,
                       Config::Tile::cluster_place());
    if constexpr (!Early) shared.roll().answer();
    if constexpr (requires { order.draws; }) {
      if (order.draws) shared.roll().waive();
    }
  }
  if constexpr (Writer::needs_sync) {
    if (!Writer::enter(shared.c_tiles, params)) return false;
  }
  Config::Mainloop::enter(shared.pipeline);
  return true;
}

// The store warp's work: it fetches each tile's scales a tile ahead, and lets the writer send it.
template <class Config, AnyWalk Walk, class Loader>
DISTMM_DEVICE void serve_writer(typename Config::Shared& shared, Walk walk,
                                const ptx::TensorMap* c_tma_ops, const Loader& loader,
                                const typename Config::Writer::Params& params) {
  walk.start();
  shared.scales().fetch(loader, walk, 0);
  for (u32 turn = 1; !walk.done(); ++turn) {
    const Coord tile = walk.tile();
    const Shape shape = walk.shape();
    walk.advance();
    shared.scales().fetch(loader, walk, turn);
    if constexpr (HasStoreWarp<typename Config::Writer, typename Config::Accumulator>) {
      Config::Writer::send(c_tma_ops, shared.c_tiles, tile, shape, walk.done(), params);
    }
  }
}

}  // namespace detail

template <class Config, class Loader, class Order>
  requires OperandLoader<Loader, typename Config::CTiles, typename Config::Writer::Params> &&
           TileScheduler<typename Config::Scheduler, Order> &&
           OutputWriter<typename Config::Writer, typename Config::Accumulator>
DISTMM_DEVICE void matmul_kernel(const Loader& loader,
                                 const CTmaOps<Config::Writer::num_peers>& c_tma_ops,
                                 const Problem& problem, const Order& order,
                                 const typename Config::Writer::Params& params) {
  using Mainloop = typename Config::Mainloop;
  using Writer = typename Config::Writer;
  static_assert(kStoreWarps<Writer> == 1 || (kStoreWarps<Writer> == 3 && !Config::Scales::bytes));
  auto& shared = ptx::dynamic_shared<typename Config::Shared>();
  auto& c_tiles = shared.c_tiles;
  RollCall& roll = shared.roll();
  const auto schedule =
      shared.scheduler().template schedule<Config::waits_for_peers>(order, problem, roll);

  detail::set_up<Config>(shared, loader, c_tma_ops.maps);
  auto loads = schedule.loads();
  constexpr bool finds_tile = requires { loads.find_tile(); };
  constexpr bool prefetches =
      finds_tile && requires { Mainloop::prefetch(loader.source({}), loads, 0); };
  // The launch before may still be running, and writing the operands. Where it can, the block
  // passes its first barrier meanwhile. Without hooks, its warps wait only in their own branches.
  constexpr bool enters_early = prefetches && detail::kEntersEarly<Writer>;
  constexpr bool waits_late = enters_early && !Writer::needs_sync;
  static_assert(!(waits_late && Config::Tile::gathered), "the gathering warps don't wait");
  // Unless it would hold the barrier up, the last warp prefetches in the load warp's place.
  constexpr int prefetching_warp =
      enters_early ? Config::threads / kWarpSize - 1 : Config::load_warp;
  const int warp = ptx::warp_index();
  if constexpr (prefetches) {
    if (warp == Config::load_warp || warp == prefetching_warp) loads.find_tile();
    if constexpr (enters_early) detail::enter<Config, true>(shared, problem, order, params);
    if (warp == prefetching_warp && !loads.done()) {
      Mainloop::prefetch(loader.source(loads.tile()), loads, problem.early_k);
    }
  }
  if constexpr (!waits_late) {
    ptx::wait_for_last_launch();
    ptx::allow_next_launch();
  }
  if constexpr (!enters_early) {
    if (!detail::enter<Config, false>(shared, problem, order, params)) return;
  }
  // What peers need first. It follows the barrier, so warps that have none of it go straight on.
  if constexpr (Config::waits_for_peers && requires { Writer::open(c_tiles, params); }) {
    Writer::open(c_tiles, params);
  }

  if (warp < Mainloop::warps) {
    u32 turn = 0;
    const auto write = [&](auto& sums, Coord tile, const Shape& shape) {
      shared.scales().apply(sums, turn++, [&](typename Config::Accumulator& accumulator) {
        Writer::write_batched(c_tma_ops.maps, c_tiles, accumulator, tile, shape, problem.alpha,
                              params);
      });
    };
    Mainloop::run(shared.pipeline, loader, schedule.sums(), write);
    if constexpr (waits_late) ptx::wait_for_last_launch();  // so that no thread ends without it
  } else if (warp < Config::load_warp) {
    if constexpr (Config::Tile::gathered) {
      Mainloop::gather(shared.pipeline, loader, schedule.gathers());
    }
  } else {
    if constexpr (requires { Mainloop::lend_registers(); }) Mainloop::lend_registers();
    if (warp == Config::load_warp) {
      if constexpr (finds_tile && !prefetches) loads.find_tile();
      Mainloop::load(shared.pipeline, problem, loads, [&](Coord tile, auto&&... early) {
        if constexpr (requires { loader.begin_tile(tile, c_tiles, params, early...); }) {
          return loader.begin_tile(tile, c_tiles, params, early...);
        } else {
          return loader.begin_tile(tile, c_tiles, params);
        }
      });
      if constexpr (waits_late) ptx::wait_for_last_launch();  // likewise, if it had no tile
      if (!Config::waits_for_peers && !roll.all_present()) roll.leave();
    } else {
      if constexpr (waits_late) {
        ptx::wait_for_last_launch();
        ptx::allow_next_launch();
        if (ptx::thread_index() == RollCall::calling_warp() * kWarpSize) roll.answer();
      }
      if (kStoreWarps<Writer> > 1 || (warp == Config::store_warp && schedule.stores().writes())) {
        if constexpr (kStoreWarps<Writer> > 1) roll.settle();
        detail::serve_writer<Config>(shared, schedule.stores(), c_tma_ops.maps, loader, params);
      } else if constexpr (!Config::waits_for_peers) {
        roll.settle();
        if constexpr (requires { schedule.spare(0); }) {
          schedule.spare(warp - Config::store_warp - 1);
        }
        if constexpr (requires { loader.spare(); }) loader.spare();
      }
    }
  }

  if constexpr (Writer::needs_sync) {
    Writer::collect(c_tiles, params);
    Writer::leave(c_tiles, params);
  }
  Mainloop::leave(shared.pipeline);
}

}  // namespace distmm
