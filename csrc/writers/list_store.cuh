// A local store for a list of weights, each of which has its own result and perhaps a bias.
#pragma once

#include "comm/gather_weights.cuh"
#include "comm/slot_sum.cuh"
#include "writers/local_store.cuh"

namespace distmm {

// On every thread: fills that much of a tensor with NaN.
template <class Element, int Rows, int Cols>
DISTMM_DEVICE void spoil_box(const TensorSink& sink, Coord corner) {
  DISTMM_NO_UNROLL
  for (int i = ptx::thread_index(); i < Rows * Cols; i += ptx::block_threads()) {
    sink.spoil<Element>({corner.batch, corner.row + i / Cols, corner.col + i % Cols});
  }
}

struct ListStoreParams {
  ptx::TensorMap maps[kMostWeights];
  WeightList weights;
  LocalStoreParams any;  // has a bias if any weight does
  TensorSink sinks[kMostWeights];
};

template <class Element>
class ListStore {
  // Where only some weights have a bias, the others get -0, whose addition changes nothing.
  struct Epilogue : LinearEpilogue<Element> {
    struct Params : LinearEpilogueParams {
      bool blank = false;
    };

    template <class Shared>
    DISTMM_DEVICE static void fetch(Shared& shared, Coord tile_coord, const Shape& shape,
                                    const Params& params) {
      if (!params.blank) return LinearEpilogue<Element>::fetch(shared, tile_coord, shape, params);
      DISTMM_NO_UNROLL
      for (int col = ptx::lane_index(); col * sizeof(Element) < sizeof(shared.bias);
           col += kWarpSize) {
        shared.bias[col] = ptx::round_to<Element>(-0.0f);
      }
      ptx::mbarrier_arrive(shared.filled);
    }
  };
  using Store = BasicLocalStore<Element, Epilogue>;

 public:
  static constexpr bool needs_sync = false;
  static constexpr int num_peers = 1;
  static constexpr bool uses_no_descriptor = true;
  using Params = ListStoreParams;
  template <class Stage>
  using CTiles = typename Store::template CTiles<Stage>;

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const ListStoreParams& params) {
    Store::write_batched(nullptr, c_tiles, stage, {}, {}, alpha, {params.any});
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap*, CTiles<Stage>& c_tiles, Coord tile,
                                 Shape shape, bool last, const ListStoreParams& params) {
    const auto [weight, col] = params.weights.find(tile.col);
    const TensorSink& sink = params.sinks[weight];
    if (ptx::lane_index() == 0) ptx::tma_prefetch_map(params.maps[weight]);
    shape.n = sink.extent.col;
    Store::send(&params.maps[weight], c_tiles, {tile.batch, tile.row, col}, shape, last,
                {{sink.bias}, params.any.bias && !sink.bias});
  }

  // On every thread: fills a tile with NaN.
  template <class Tile>
  DISTMM_DEVICE static void spoil(Coord tile, const ListStoreParams& params) {
    const auto [weight, col] = params.weights.find(tile.col);
    spoil_box<Element, Tile::rows, Tile::cols>(params.sinks[weight], {tile.batch, tile.row, col});
  }
};

}  // namespace distmm
