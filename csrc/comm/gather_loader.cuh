// The receiving side of an all-gather within the matmul kernel: a loader that waits until a tile's
// rows of `a` have come from the other ranks. See gemm/loader.cuh.
#pragma once

#include "comm/gather.cuh"
#include "gemm/loader.cuh"

namespace distmm {

// A tile that has only this rank's rows reads them where they are. Any other reads the workspace.
// The writer provides `c_tiles.state`, `params.gather` and `params.shape`.
template <int Ranks>
struct GatherLoader {
  ptx::TensorMap a_map, b_map;
  ptx::TensorMap gathered_maps[2];  // by the epoch's parity
  OperandLayout a, b;
  i64 row_bytes;
  int own_first, own_rows;

  DISTMM_DEVICE bool a_transposed() const { return false; }
  DISTMM_DEVICE bool b_transposed() const { return b.transposed; }

  DISTMM_DEVICE void prefetch() const {
    ptx::tma_prefetch_map(a_map);
    ptx::tma_prefetch_map(b_map);
  }

  template <class CTiles, class Params>
  DISTMM_DEVICE TileSource begin_tile(Coord tile, CTiles& c_tiles, const Params& params) const {
    const OperandSource from_b{b_map, b, tile.batch, tile.col};
    const int end = lesser(tile.row + a.lines, params.shape.m);
    if (own_first <= tile.row && tile.row < end && end <= own_first + own_rows) {
      return {{a_map, a, tile.batch, tile.row - own_first}, from_b};
    }
    BlockState& state = c_tiles.state;
    if (ptx::warp_ballot(ptx::load_relaxed_shared(&state.failed)) ||
        !GatherProtocol<Ranks>::wait(params.gather, state.epoch, tile.batch, tile.row * row_bytes,
                                     end * row_bytes, [] { ptx::sleep(64); })) {
      state.fail();  // the block goes on with any rows, and then spoils its tiles
      return {{a_map, a, tile.batch, 0}, from_b};
    }
    ptx::fence_proxy_async_global();  // the peers' plain stores precede TMA's reads
    return {{gathered_maps[state.epoch % 2], a, tile.batch, tile.row}, from_b};
  }
};

}  // namespace distmm
