// A local store for a list of weights, each of which has its own result and perhaps a bias.
#pragma once

#include "comm/gather_weights.cuh"
#include "comm/slot_sum.cuh"
#include "writers/local_store.cuh"
#include "writers/transposed_store.cuh"

namespace distmm {

// On every thread: fills that much of a tensor with NaN, but no row from `end` on.
template <class Element, int Rows, int Cols>
DISTMM_DEVICE void spoil_box(const TensorSink& sink, Coord corner, int end) {
  DISTMM_NO_UNROLL
  for (int i = ptx::thread_index(); i < lesser(Rows, end - corner.row) * Cols;
       i += ptx::block_threads()) {
    sink.spoil<Element>({corner.batch, corner.row + i / Cols, corner.col + i % Cols});
  }
}

template <int Maps>
struct ListStoreParams {
  ptx::TensorMap maps[kMostWeights * Maps];
  WeightList weights;
  LocalStoreParams any;  // has a bias if any weight does
  TensorSink sinks[kMostWeights];
};

// `Store` is the plain store for one weight: a LocalStore, or a TransposedStore.
template <class Element, class Store>
class ListStore {
 public:
  static constexpr bool needs_sync = false;
  static constexpr int num_peers = 1;
  static constexpr bool uses_no_descriptor = true;
  using Params = ListStoreParams<Store::num_peers>;
  template <class Stage>
  using CTiles = typename Store::template CTiles<Stage>;

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const Params& params) {
    Store::write_batched(nullptr, c_tiles, stage, {}, {}, alpha, {params.any.bias});
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap*, CTiles<Stage>& c_tiles, Coord tile,
                                 Shape shape, bool last, const Params& params) {
    constexpr bool swapped = Stage::Tile::trimmed;
    const auto [weight, col] = params.weights.find(swapped ? tile.row : tile.col);
    const TensorSink& sink = params.sinks[weight];
    const ptx::TensorMap* const maps = params.maps + weight * Store::num_peers;
    if (ptx::lane_index() == 0) ptx::tma_prefetch_map(*maps);
    (swapped ? tile.row : tile.col) = col;
    (swapped ? shape.m : shape.n) = sink.extent.col;
    if (params.any.bias && !sink.bias) fetch_no_bias(c_tiles.epilogue);
    Store::send(maps, c_tiles, tile, shape, last, {sink.bias});
  }

  // As `spoil_box`, in the list's product.
  template <int Rows, int Cols>
  DISTMM_DEVICE static void spoil(Coord corner, int end, const Params& params) {
    const auto [weight, col] = params.weights.find(corner.col);
    spoil_box<Element, Rows, Cols>(params.sinks[weight], {corner.batch, corner.row, col}, end);
  }

 private:
  // Where only some weights have a bias, the others get -0, whose addition changes nothing.
  template <class Shared>
  DISTMM_DEVICE static void fetch_no_bias(Shared& shared) {
    DISTMM_NO_UNROLL
    for (int col = ptx::lane_index(); col * sizeof(Element) < sizeof(shared.bias);
         col += kWarpSize) {
      shared.bias[col] = ptx::round_to<Element>(-0.0f);
    }
    ptx::mbarrier_arrive(shared.filled);
  }
};

template <class Store>
constexpr bool kStoresList = false;
template <class Element, class Store>
constexpr bool kStoresList<ListStore<Element, Store>> = true;

}  // namespace distmm
