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

template <class Config, class Loader>
DISTMM_DEVICE void set_up(typename Config::Shared& shared, const Loader& loader,
                          const ptx::TensorMap* c_tma_ops) {
  if (ptx::thread_index() == 0) {
    shared.pipeline.init();
    shared.c_tiles.init();
    shared.scales().init();
    shared.scheduler().init();
    ptx::fence_mbarrier_init();       // the barriers exist before another block signals them
    ptx::fence_proxy_async_shared();  // and before TMA does
  } else if (ptx::thread_index() == Config::load_warp * kWarpSize) {
    loader.prefetch();
  } else if (ptx::thread_index() == Config::store_warp * kWarpSize) {
    constexpr bool unused = requires { requires Config::Writer::uses_no_descriptor; };
    for (int peer = 0; peer < Config::Writer::num_peers && !unused; ++peer) {
      ptx::tma_prefetch_map(c_tma_ops[peer]);
    }
  }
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
  // The load warp can ask for the first operands while another warp makes the barriers.
  constexpr bool finds_tile = requires { loads.find_tile(); };
  constexpr bool prefetches =
      finds_tile && requires { Mainloop::prefetch(loader.source({}), loads, 0); };
  if constexpr (prefetches) {
    if (ptx::warp_index() == Config::load_warp && !loads.done()) {
      loads.find_tile();
      Mainloop::prefetch(loader.source(loads.tile()), loads, problem.early_k);
    }
  }
  // Up to here the launch before may still be running, and writing the operands.
  ptx::wait_for_last_launch();
  ptx::allow_next_launch();
  if constexpr (!Config::waits_for_peers) {
    // A writer's hooks may end a block early, or count on its fixed share of the tiles.
    Queues* const queues = Writer::needs_sync ? nullptr : problem.queues;
    if (ptx::thread_index() == 0) {
      roll.init(queues, Config::Tile::cluster_place());
      if constexpr (requires { order.draws; }) {
        if (order.draws) roll.waive();
      }
    }
  }
  if constexpr (Writer::needs_sync) {
    if (!Writer::enter(c_tiles, params)) return;
  }
  Mainloop::enter(shared.pipeline);
  // What peers need first. It follows the barrier, so warps that have none of it go straight on.
  if constexpr (Config::waits_for_peers && requires { Writer::open(c_tiles, params); }) {
    Writer::open(c_tiles, params);
  }

  const int warp = ptx::warp_index();
  if (warp < Mainloop::warps) {
    u32 turn = 0;
    const auto write = [&](auto& sums, Coord tile, const Shape& shape) {
      shared.scales().apply(sums, turn++, [&](typename Config::Accumulator& accumulator) {
        Writer::write_batched(c_tma_ops.maps, c_tiles, accumulator, tile, shape, problem.alpha,
                              params);
      });
    };
    Mainloop::run(shared.pipeline, loader, schedule.sums(), write);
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
      if (!Config::waits_for_peers && !roll.all_present()) roll.leave();
    } else if (kStoreWarps<Writer> > 1 ||
               (warp == Config::store_warp && schedule.stores().writes())) {
      if constexpr (kStoreWarps<Writer> > 1) roll.settle();
      detail::serve_writer<Config>(shared, schedule.stores(), c_tma_ops.maps, loader, params);
    } else if constexpr (!Config::waits_for_peers) {
      roll.settle();
      if constexpr (requires { schedule.spare(0); }) schedule.spare(warp - Config::store_warp - 1);
      if constexpr (requires { loader.spare(); }) loader.spare();
    }
  }

  if constexpr (Writer::needs_sync) {
    Writer::collect(c_tiles, params);
    Writer::leave(c_tiles, params);
  }
  Mainloop::leave(shared.pipeline);
}

}  // namespace distmm
