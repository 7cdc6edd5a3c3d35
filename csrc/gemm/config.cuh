// Derives a kernel's warps and shared memory from its mainloop and its writer.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/pipeline.cuh"
#include "writers/output_writer.cuh"

namespace distmm {

template <class MainloopType, class WriterType>
struct Config {
  using Mainloop = MainloopType;
  using Writer = WriterType;
  using Element = typename Mainloop::Element;
  using Tile = typename Mainloop::Tile;
  using CTiles = typename Writer::template CTiles<typename Mainloop::Stage>;

  // The mainloop's warps come first. Two more are the writer's to use, if it needs_sync.
  static constexpr int load_warp = Mainloop::warps;
  static constexpr int store_warp = load_warp + 1;
  static constexpr int threads = (store_warp + 3) * kWarpSize;

  // The operands get all the shared memory that the writer leaves.
  static constexpr int shared_limit = 227 * 1024;
  static constexpr int ring_bytes = 1024;
  using OperandStage = OperandStep<Tile>[kStageSteps<Tile>];
  static constexpr int depth =
      (shared_limit - ring_bytes - int{sizeof(CTiles)}) / int{sizeof(OperandStage)};
  static_assert(depth >= 2, "the writer's CTiles leaves no room for operands: take a smaller tile");

  struct Shared {
    OperandStage stages[depth];
    CTiles c_tiles;
    Ring<depth> ring;
  };
  static_assert(sizeof(Shared) <= shared_limit);
};

}  // namespace distmm
