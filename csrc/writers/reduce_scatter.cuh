// The writer of every large reduction. It sends alpha * tile to the owners, and sums what the other
// ranks send here. It uses only what is public, so a copy of it is a start for a writer of your
// own.
#pragma once

#include "comm/peers.cuh"

namespace distmm {

template <class Reduction>
struct ReduceScatter : PeerWriter<Reduction> {
  using Base = PeerWriter<Reduction>;
  using Params = typename Base::Params;
  template <class Stage>
  using CTiles = typename Base::template CTiles<Stage>;

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const Params&) {
    Base::put(c_tiles, stage, [alpha](int, int, auto fragment) {
      DISTMM_UNROLL
      for (int i = 0; i < fragment.size; ++i) fragment[i] *= alpha;
      return fragment;
    });
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile_coord, const Shape&, bool last, const Params& params) {
    typename Base::template Sender<Stage> sender(c_tiles, tile_coord, last, params);
    sender.store(c_tma_ops);
    sender.flag();
  }

  template <class Stage>
  DISTMM_DEVICE static void collect(CTiles<Stage>& c_tiles, const Params& params) {
    Base::receive(c_tiles, params);
  }
};

}  // namespace distmm
