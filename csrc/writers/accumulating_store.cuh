// The local store that adds each tile to the result. While the tile is computed, TMA brings the
// result's values to where the tile's will be put. TMA's own addition would round a 16-bit result
// twice.
#pragma once

#include "writers/activated_store.cuh"

namespace distmm {

template <class Element, class Activation>
struct AccumulatingStore : ActivatedStore<Element, Activation> {
  using Base = ActivatedStore<Element, Activation>;

  template <class Stage>
  struct CTiles : Base::template CTiles<Stage> {
    ptx::Mbarrier landed;

    DISTMM_DEVICE void init() {
      Base::template CTiles<Stage>::init();
      ptx::mbarrier_init(landed, 1);
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const ActivatedParams& params) {
    wait_or_trap(c_tiles.landed, c_tiles.store.tiles_put() % 2);
    Base::write_mapped(c_tiles, stage, alpha, params, [&](int row, int col, auto fragment) {
      const auto before = c_tiles.store.template fragment<decltype(fragment)::size>(row, col);
      DISTMM_UNROLL
      for (int i = 0; i < fragment.size; ++i) fragment[i] += ptx::widen(before[i]);
      return fragment;
    });
  }

  // The same lane has seen the last tile's stores read these cells.
  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile_coord, const Shape& shape, bool last,
                                 const ActivatedParams& params) {
    if (ptx::lane_index() == 0) {
      constexpr int cells = decltype(c_tiles.store)::cells;
      const int first = Base::Epilogue::output_cols(tile_coord.col);
      ptx::mbarrier_arrive_expect(c_tiles.landed,
                                  cells * kCellRows * Base::line_bytes(Stage::Tile::cols));
      DISTMM_NO_UNROLL
      for (int i = 0; i < cells; ++i) {
        const SharedCell cell = c_tiles.store.cell({tile_coord.batch, tile_coord.row, first}, i);
        const Coord at = Stage::Tile::ragged ? in_ragged_map(cell.at, shape.m) : cell.at;
        ptx::tma_load(const_cast<SharedCell::Line*>(cell.lines), c_tma_ops[0], c_tiles.landed,
                      ptx::cache_policy(false), at.col, at.row, at.batch,
                      Stage::Tile::ragged * kRaggedWindow);
      }
    }
    ptx::warp_sync();
    Base::send(c_tma_ops, c_tiles, tile_coord, shape, last, params);
  }
};

}  // namespace distmm
