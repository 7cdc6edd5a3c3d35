// The receiving side of an all-gather within the matmul kernel: a loader that waits until a tile's
// rows of `a` have come from the other ranks. See gemm/loader.cuh.
#pragma once

#include "comm/gather_chunks.cuh"
#include "comm/gather_weights.cuh"
#include "gemm/gated_loader.cuh"

namespace distmm {

// A tile that has only this rank's rows reads them where they are. Any other reads the workspace.
// The writer provides `c_tiles.state`, `params.gather` and `params.problem`. With a `Half`, the
// first two weights are those of a gated activation, and each fills so many columns of a tile. With
// `Swapped` operands, as in gemm/trimmed_sm90.cuh, the kernel takes the weights for its `a`.
template <int Ranks, int Half, bool Swapped>
struct GatherLoader {
  static constexpr int b_panel_cols = gated_panel_cols(Half);

  // As in TensorLoader, a tile at an operand's edge has boxes that end there. For `a` those are the
  // second of each pair. A short list of weights has them in the second half of its arrays.
  static constexpr int kMostEdges = kMostWeights / 2;

  ptx::TensorMap a_maps[2];
  ptx::TensorMap gathered_maps[2][2];  // by the epoch's parity first
  ptx::TensorMap b_maps[kMostWeights];
  i64 row_bytes;
  int own_first, own_rows;
  int edge_row, edge_cols[kMostEdges];  // where those tiles start, or -1
  WeightList weights;
  OperandLayout a[2], b[kMostWeights];  // all weights are transposed, or none is
  Scale own_scale, gathered_scales[2], b_scales[kMostWeights];

  DISTMM_DEVICE bool a_transposed() const { return Swapped && b[0].transposed; }
  DISTMM_DEVICE bool b_transposed() const { return !Swapped && b[0].transposed; }

  DISTMM_DEVICE void prefetch() const {
    ptx::tma_prefetch_map(a_maps[0]);
    ptx::tma_prefetch_map(b_maps[0]);
    if constexpr (Half > 0) ptx::tma_prefetch_map(b_maps[1]);
    for (const auto& maps : gathered_maps) ptx::tma_prefetch_map(maps[0]);
  }

  DISTMM_DEVICE auto weights_of(Coord tile) const {
    int first = 0;
    DISTMM_UNROLL
    for (int i = 0; i < kMostEdges; ++i) {
      if (tile.col == edge_cols[i]) first = kMostEdges;
    }
    if constexpr (Half > 0) {
      const OperandSource gate{b_maps[first], b[first], tile.batch, tile.col / 2, b_scales[0]};
      return GatedSource<Half>::of(gate, b_maps[first + 1], b_scales[1]);
    } else {
      const auto [weight, col] = weights.find(tile.col);
      const int place = first + weight;
      return OperandSource{b_maps[place], b[place], tile.batch, col, b_scales[weight]};
    }
  }

  // The tile's rows start at `row` of those maps.
  DISTMM_DEVICE auto with_rows(Coord tile, const ptx::TensorMap (&maps)[2], int row,
                               const Scale& scale) const {
    tile = swapped_if<Swapped>(tile);
    const bool low = tile.row == edge_row;
    const OperandSource rows{maps[low], a[low], tile.batch, row, scale};
    const auto columns = weights_of(tile);
    if constexpr (Swapped) {
      return TileSource<decltype(columns), OperandSource>{columns, rows};
    } else {
      return TileSource<OperandSource, decltype(columns)>{rows, columns};
    }
  }

  // With this rank's first rows in place of the tile's.
  DISTMM_DEVICE auto source(Coord tile) const { return with_rows(tile, a_maps, 0, own_scale); }

  // Such scales have been gathered before the launch.
  DISTMM_DEVICE auto scale_source(Coord tile) const {
    return with_rows(tile, a_maps, tile.row, gathered_scales[0]);
  }

  template <class CTiles, class Params>
  DISTMM_DEVICE auto begin_tile(Coord tile, CTiles& c_tiles, const Params& params) const {
    return begin_tile(tile, c_tiles, params, [](const auto&) {});
  }

  template <class CTiles, class Params, class LoadB>
  DISTMM_DEVICE auto begin_tile(Coord tile, CTiles& c_tiles, const Params& params,
                                LoadB&& load_b) const -> decltype(source(tile)) {
    const auto own = source(tile);
    const Shape& shape = params.problem.shape;
    const int row = swapped_if<Swapped>(tile).row;
    const int end = lesser(row + a[0].lines, Swapped ? shape.n : shape.m);
    if (own_first <= row && row < end && end <= own_first + own_rows) {
      return with_rows(tile, a_maps, row - own_first, own_scale);
    }
    load_b(own);
    const auto pause = [] { ptx::sleep(32); };
    BlockState& state = c_tiles.state;
    const bool came = !ptx::warp_ballot(ptx::load_relaxed_shared(&state.failed)) &&
                      GatherChunks<Ranks>::wait(params.gather, state.epoch, tile.batch,
                                                row * row_bytes, end * row_bytes, pause);
    regroup();
    if (!ptx::warp_ballot(came)) {
      state.fail();      // the block goes on with any rows, and then spoils its tiles
      ptx::fence_sys();  // the fault's record precedes the loads that its cluster may use
      ptx::warp_sync();
      return own;
    }
    ptx::fence_proxy_async_global();  // the rows' plain stores precede TMA's reads
    const int buffer = state.epoch % 2;
    return with_rows(tile, gathered_maps[buffer], row, gathered_scales[buffer]);
  }
};

}  // namespace distmm
