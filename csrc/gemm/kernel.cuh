// The persistent, warp-specialised matmul. It names no concrete mainloop, loader, order or writer:
// a generated stub joins them.
#pragma once

#include "gemm/config.cuh"
#include "gemm/tile_order.cuh"
#include "ptx/sync.cuh"

namespace distmm {

struct Problem {
  Shape shape;  // no side is zero
  float alpha;
};

template <int Peers>
struct CTmaOps {
  ptx::TensorMap maps[Peers];
};

namespace detail {

template <class Config, class Loader, class Walk>
DISTMM_DEVICE void load_tiles(typename Config::Shared& shared, const Loader& loader, Walk walk,
                              int stages) {
  using Element = typename Config::Element;
  constexpr int steps = kStageSteps<typename Config::Tile>;
  const u32 bytes = steps * loader.template step_bytes<typename Config::Tile>();
  typename Ring<Config::depth>::Cursor at;
  for (; !walk.done(); walk.advance()) {
    const Coord tile = walk.tile();
    loader.begin_tile(tile);
    DISTMM_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage, at.advance()) {
      shared.ring.wait_freed(at);
      ptx::Mbarrier& landed = shared.ring.filled[at.index];
      ptx::mbarrier_arrive_expect(landed, bytes);
      DISTMM_UNROLL
      for (int i = 0; i < steps; ++i) {
        loader.template load<Element>(shared.stages[at.index][i], landed, tile, stage * steps + i);
      }
    }
  }
}

template <class Config, class Loader>
DISTMM_DEVICE void set_up(typename Config::Shared& shared, const Loader& loader,
                          const ptx::TensorMap* c_tma_ops) {
  if (ptx::thread_index() == 0) {
    shared.ring.init(1, Config::Mainloop::stage_readers);
    shared.c_tiles.init();
    ptx::fence_mbarrier_init();       // the barriers exist before another block signals them
    ptx::fence_proxy_async_shared();  // and before TMA does
  } else if (ptx::thread_index() == Config::load_warp * kWarpSize) {
    loader.prefetch();
  } else if (ptx::thread_index() == Config::store_warp * kWarpSize) {
    for (int peer = 0; peer < Config::Writer::num_peers; ++peer) {
      ptx::tma_prefetch_map(c_tma_ops[peer]);
    }
  }
}

}  // namespace detail

template <class Config, class Loader, TileOrder Order>
  requires OperandLoader<Loader, typename Config::Element, typename Config::Tile> &&
           OutputWriter<typename Config::Writer, typename Config::Mainloop::Stage>
DISTMM_DEVICE void matmul_kernel(const Loader& loader,
                                 const CTmaOps<Config::Writer::num_peers>& c_tma_ops,
                                 const Problem& problem, const Order& order,
                                 const typename Config::Writer::Params& params) {
  using Writer = typename Config::Writer;
  auto& shared = ptx::dynamic_shared<typename Config::Shared>();
  auto& c_tiles = shared.c_tiles;
  const Shape& shape = problem.shape;
  const int stages = ceil_div(
      shape.k, kStepElements<typename Config::Element> * kStageSteps<typename Config::Tile>);
  TileWalk<typename Config::Tile, Order> walk(order, shape);

  detail::set_up<Config>(shared, loader, c_tma_ops.maps);
  if constexpr (Writer::needs_sync) {
    if (!Writer::enter(c_tiles, params)) return;
  }
  ptx::block_sync();
  if constexpr (Config::Tile::cluster > 1) ptx::cluster_sync_relaxed();

  const int warp = ptx::warp_index();
  if (warp < Config::load_warp) {
    Config::Mainloop::run(shared, loader, walk, stages, [&](auto& stage, Coord tile) {
      Writer::write_batched(c_tma_ops.maps, c_tiles, stage, tile, shape, problem.alpha, params);
    });
  } else if (warp == Config::load_warp) {
    if (ptx::elect_one()) detail::load_tiles<Config>(shared, loader, walk, stages);
    ptx::warp_sync();
  } else if (warp == Config::store_warp) {
    if constexpr (HasStoreWarp<Writer, typename Config::Mainloop::Stage>) {
      for (; !walk.done(); walk.advance()) {
        Writer::send(c_tma_ops.maps, c_tiles, walk.tile(), shape, walk.last(), params);
      }
    }
  }

  if constexpr (Writer::needs_sync) {
    Writer::collect(c_tiles, params);
    Writer::leave(c_tiles, params);
  }
  // A block's shared memory must outlive the last signal that its cluster sends there.
  if constexpr (Config::Tile::cluster > 1) ptx::cluster_sync_relaxed();
}

}  // namespace distmm
