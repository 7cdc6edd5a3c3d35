// Writes alpha * tile + bias to a tensor on this GPU: one peer, no barrier.
//
// A user's writer may derive from it, and from its Params and CTiles, and call `write_mapped`.
#pragma once

#include "writers/output_writer.cuh"
#include "writers/tile_store.cuh"

namespace distmm {

struct LocalStoreParams {
  const void* bias;  // null, or n elements
};

template <class Element>
struct LocalStore {
  static constexpr bool needs_sync = false;
  static constexpr int num_peers = 1;
  using Params = LocalStoreParams;
  using Stored = Element;

  template <class Stage>
  struct CTiles {
    TileStore<Element, Stage> store;
    // The tile's bias, which the store warp fetches while the tile is computed.
    Element bias[Stage::Tile::cols];
    ptx::Mbarrier bias_filled;

    DISTMM_DEVICE void init() {
      store.init();
      ptx::mbarrier_init(bias_filled, kWarpSize);
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const Params& params) {
    write_mapped(c_tiles, stage, alpha, params, [](int, int, auto fragment) { return fragment; });
  }

  // Stores `map(row, col, fragment)` for each fragment of alpha * tile + bias, still in fp32, and
  // releases the stage.
  template <class Stage, class Map>
  DISTMM_DEVICE static void write_mapped(CTiles<Stage>& c_tiles, Stage& stage, float alpha,
                                         const Params& params, Map&& map) {
    auto& store = c_tiles.store;
    if (params.bias == nullptr) {
      store.put(stage, [&](int row, int col, auto fragment) {
        return map(row, col, scaled(fragment, alpha));
      });
      return;
    }
    wait_or_trap(c_tiles.bias_filled, store.tiles_put() % 2);
    store.put(stage, [&](int row, int col, auto fragment) {
      const auto bias =
          *reinterpret_cast<Vector<Element, decltype(fragment)::size>*>(c_tiles.bias + col);
      DISTMM_UNROLL
      for (int i = 0; i < fragment.size; ++i) {
        fragment[i] = fragment[i] * alpha + ptx::widen(bias[i]);
      }
      return map(row, col, fragment);
    });
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile_coord, const Shape& shape, bool, const Params& params) {
    // The last tile's bias has no readers left, since all of that tile has been sent.
    if (const auto* bias = static_cast<const Element*>(params.bias)) {
      DISTMM_UNROLL
      for (int i = 0; i < Stage::Tile::cols / kWarpSize; ++i) {
        const int col = i * kWarpSize + ptx::lane_index();
        c_tiles.bias[col] = ptx::load_constant(bias + lesser(tile_coord.col + col, shape.n - 1));
      }
      ptx::mbarrier_arrive(c_tiles.bias_filled);
    }
    const Shard whole{.extent = {shape.batch, shape.m, shape.n}};
    c_tiles.store.template send<num_peers>(c_tma_ops, &whole, 0, tile_coord, [](int) {});
  }
};

}  // namespace distmm
