// The contract for an epilogue, which says what happens to a tile's values between the accumulator
// and the store. It knows nothing of where they go. linear.cuh is the example.
//
// An epilogue is a struct of static members:
//
//   Params              Its part of the writer's kernel parameter.
//   output_cols(cols)   How many columns of output come from that many of the product. It is also
//                       applied to the tile's first column and to the product's width. A tile's
//                       output must be whole cells wide.
//   result_cols(cols)   Is optional: the same for each tensor of an output that goes to several.
//                       That may end with half a cell.
//   Shared<Tile>        Its shared memory. One thread calls its `init()` before any tile.
//
//   fetch(shared, tile_coord, shape, params)
//     The store warp calls it for each tile, to bring in what the tile needs while it is computed.
//     By then all of the previous tile's output has been made.
//
//   apply(shared, accumulator, alpha, params, turn, store)
//     The accumulator's warps call it for each tile. `turn()` says how many tiles the block has had
//     before this one. It calls `store(source, finish)` once, and the output is then
//     `finish(row, col, fragment)` for each fragment of `source`, in fp32.
//
// If the output is as wide as the tile, the source is the accumulator. Otherwise it is any object
// with the same `for_each_fragment<First, Cols>(visit)`, over the output's columns. That may read
// any columns of the accumulator. It must give each thread the same places, in the same order, as
// the accumulator does for those `First` and `Cols`.
#pragma once

#include "gemm/tile.cuh"

namespace distmm {

template <class T, class Tile>
concept TileEpilogue = requires(typename T::template Shared<Tile>& shared, Coord tile_coord,
                                Shape shape, const typename T::Params& params) {
  requires T::output_cols(Tile::cols) > 0;
  shared.init();
  T::fetch(shared, tile_coord, shape, params);
};

}  // namespace distmm
