// Derives a kernel's warps and shared memory from its mainloop and its writer.
#pragma once

#include "gemm/scales.cuh"
#include "writers/output_writer.cuh"

namespace distmm {

template <class MainloopType, class WriterType>
struct Config {
  using Mainloop = MainloopType;
  using Writer = WriterType;
  using Element = typename Mainloop::Element;
  using Tile = typename Mainloop::Tile;
  using Stage = ScaledStage<Element, typename Mainloop::Stage>;
  using CTiles = typename Writer::template CTiles<Stage>;

  // The mainloop's warps come first. Two more are the writer's to use, if it needs_sync.
  static constexpr int load_warp = Mainloop::warps;
  static constexpr int store_warp = load_warp + 1;
  static constexpr int threads = (store_warp + 3) * kWarpSize;

  // The operands get all the shared memory that the writer leaves.
  static constexpr int shared_limit = 227 * 1024;
  using Pipeline = typename Mainloop::template Pipeline<shared_limit - int{sizeof(CTiles)}>;

  struct Shared {
    Pipeline pipeline;
    CTiles c_tiles;
  };
  static_assert(sizeof(Shared) <= shared_limit);
};

}  // namespace distmm
