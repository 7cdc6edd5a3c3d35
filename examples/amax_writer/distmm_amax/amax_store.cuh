// Stores the result as distmm does, and records the largest magnitude in each 64 x 64 block of it.
#pragma once

#include "reduce/block_reducer.cuh"
#include "writers/local_store.cuh"

namespace amax {

using namespace distmm;

// Every tile is made of whole blocks, so the record doesn't depend on which tile distmm picks.
constexpr int kSide = 64;

template <class Element>
struct AmaxStore : LocalStore<Element> {
  using Base = LocalStore<Element>;

  struct Params : Base::Params {
    float* amax;  // [batch, blocks down, blocks across]
  };

  template <class Stage>
  struct CTiles : Base::template CTiles<Stage> {
    ReducerScratch<Stage::warps * kWarpSize, u32> scratch;
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord tile, const Shape& shape, float alpha,
                                          const Params& params) {
    constexpr int across = Stage::Tile::cols / kSide;
    constexpr int blocks = Stage::Tile::rows / kSide * across;
    // Without its sign, a float's bits order as its magnitude does, with NaN on top.
    u32 largest[blocks] = {};
    Base::write_mapped(c_tiles, stage, alpha, params, [&](int row, int col, auto fragment) {
      u32 bits = 0;
      DISTMM_UNROLL
      for (int i = 0; i < fragment.size; ++i) {
        if (tile.row + row < shape.m && tile.col + col + i < shape.n) {
          bits = greater(bits, bit_cast<u32>(fragment[i]) & 0x7fffffff);
        }
      }
      // An index that varies would move the array out of registers.
      DISTMM_UNROLL
      for (int i = 0; i < blocks; ++i) {
        const bool here = i / across == row / kSide && i % across == col / kSide;
        largest[i] = greater(largest[i], here ? bits : 0);
      }
      return fragment;
    });

    const BlockReducer reducer(c_tiles.scratch, /*barrier=*/1);
    const int rows = ceil_div(shape.m, kSide), cols = ceil_div(shape.n, kSide);
    DISTMM_UNROLL
    for (int i = 0; i < blocks; ++i) {
      const u32 bits = reducer.max(largest[i]);
      const int row = tile.row / kSide + i / across, col = tile.col / kSide + i % across;
      if (ptx::thread_index() == 0 && row < rows && col < cols) {
        params.amax[(i64{tile.batch} * rows + row) * cols + col] = bit_cast<float>(bits);
      }
    }
  }
};

}  // namespace amax
