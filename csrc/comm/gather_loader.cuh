// The receiving side of an all-gather within the matmul kernel: a loader that waits until a tile's
// rows of `a` have come from the other ranks. See gemm/loader.cuh.
#pragma once

#include "comm/gather_chunks.cuh"
#include "comm/gather_weights.cuh"
#include "gemm/loader.cuh"

namespace distmm {

// While a block awaits its first rows, it fills its stages with b and then brings more into L2. A
// little goes after each look at the flags, since a long queue at memory would hold up the gather
// itself. All count elements of K.
struct Lookahead {
  int k_block;
  int each;  // after each look
  int end;
};

// A tile that has only this rank's rows reads them where they are. Any other reads the workspace.
// The writer provides `c_tiles.state`, `params.gather` and `params.shape`.
template <int Ranks>
struct GatherLoader {
  static constexpr bool a_may_be_late = true;

  ptx::TensorMap a_map;
  ptx::TensorMap gathered_maps[2];  // by the epoch's parity
  ptx::TensorMap b_maps[kMostWeights];
  i64 row_units;  // of the gather's `starts`
  int own_first, own_rows;
  int panel_k;  // zero, or the K of a panel, if a block's first tile awaits those one by one
  Lookahead ahead;
  WeightList weights;
  OperandLayout a, b[kMostWeights];  // all weights are transposed, or none is

  DISTMM_DEVICE bool a_transposed() const { return false; }
  DISTMM_DEVICE bool b_transposed() const { return b[0].transposed; }

  DISTMM_DEVICE void prefetch() const {
    ptx::tma_prefetch_map(a_map);
    ptx::tma_prefetch_map(b_maps[0]);
    for (const auto& map : gathered_maps) ptx::tma_prefetch_map(map);
  }

  // With this rank's first rows in place of the tile's.
  DISTMM_DEVICE TileSource source(Coord tile) const {
    const auto [weight, col] = weights.find(tile.col);
    return {{a_map, a, tile.batch, 0}, {b_maps[weight], b[weight], tile.batch, col}};
  }

  template <class CTiles, class Params>
  DISTMM_DEVICE TileSource begin_tile(Coord tile, CTiles& c_tiles, const Params& params) const {
    KPart whole{};
    return begin_tile(tile, c_tiles, params, whole, [](const TileSource&) { return 0; });
  }

  template <class CTiles, class Params, class LoadB>
  DISTMM_DEVICE TileSource begin_tile(Coord tile, CTiles& c_tiles, const Params& params,
                                      KPart& part, LoadB&& load_b) const {
    const TileSource own = source(tile);
    const int end = lesser(tile.row + a.lines, params.shape.m);
    if (own_first <= tile.row && tile.row < end && end <= own_first + own_rows) {
      return {{a_map, a, tile.batch, tile.row - own_first}, own.b};
    }
    int fetched = load_b(own);
    int panel = kAllPanels;
    if (panel_k > 0 && (fetched > 0 || part.begin > 0)) {
      panel = u32(part.begin) / panel_k;
      part.end = lesser(part.begin + panel_k, part.end);
    }
    const auto pause = [&] {
      if (0 < fetched && fetched < ahead.end) {
        fetch(own.b, fetched, lesser(fetched + ahead.each, ahead.end));
        fetched += ahead.each;
      }
      ptx::sleep(32);
    };
    BlockState& state = c_tiles.state;
    const bool came =
        !ptx::warp_ballot(ptx::load_relaxed_shared(&state.failed)) &&
        GatherChunks<Ranks>::wait(params.gather, state.epoch, tile.batch, tile.row * row_units,
                                  end * row_units, panel, pause);
    regroup();
    if (!ptx::warp_ballot(came)) {
      state.fail();  // the block goes on with any rows, and then spoils its tiles
      return own;
    }
    ptx::fence_proxy_async_global();  // the rows' plain stores precede TMA's reads
    return {{gathered_maps[state.epoch % 2], a, tile.batch, tile.row}, own.b};
  }

 private:
  // The blocks of a cluster take the k-blocks in turn.
  DISTMM_DEVICE void fetch(const OperandSource& from, int begin, int end) const {
    const int width = from.layout.transposed ? from.layout.lines : 1;
    const int step = ahead.k_block * ptx::cluster_blocks();
    DISTMM_NO_UNROLL
    for (int k = begin + ahead.k_block * ptx::block_in_cluster(); k < end; k += step) {
      DISTMM_NO_UNROLL
      for (int side = 0; side < width; side += kPanelSide) {
        const OperandSource box{from.map, from.layout, from.batch, from.first + side};
        if (ptx::elect_one()) box.prefetch(k);
      }
    }
  }
};

}  // namespace distmm
