// The contract between the matmul kernel and whatever takes its output tiles.
//
// A writer is a struct of static members. local_store.cuh is the smallest example, and
// docs/writers.md is the guide. Users' writers rely on all that this comment says.
//
//   needs_sync     Whether the kernel calls the barrier hooks below.
//   num_peers      How many TMA descriptors `c_tma_ops` holds.
//   Params         The writer's own kernel parameter.
//   CTiles<Stage>  The writer's shared memory. One thread calls its `init()` before any tile. The
//                  kernel gives the rest of shared memory to the operands' pipeline.
//
//   write_batched(c_tma_ops, c_tiles, stage, tile_coord, shape, alpha, params)
//     Called for each of the block's tiles by all threads of the first `Stage::warps` warps.
//     `tile_coord` is the tile's first element. A tile may overhang `shape`, even wholly, and its
//     values there mean nothing. `alpha` has not been applied.
//
//   send(c_tma_ops, c_tiles, tile_coord, shape, last, params)                            (optional)
//     Called for the same tiles, in the same order, by all lanes of a warp that does nothing else.
//     It runs beside the next tile's arithmetic, unless `last`. The writer pairs it with
//     write_batched through barriers in `c_tiles`.
//
// The barrier hooks, each called by every thread of every block:
//
//   enter(c_tiles, params)    First. To skip the launch, all return false.
//   collect(c_tiles, params)  Once a warp has no other work. Two warps have none from the start.
//   leave(c_tiles, params)    Last.
//
// `stage` is the accumulator: the finished tile in fp32, wherever the architecture keeps it. Only a
// writer's signatures call it that. Anywhere else a stage is one buffer of the operands' pipeline.
//
//   Stage::Tile::rows, ::cols
//     For a user's writer, multiples of 64. They divide `tile_coord`.
//   stage.for_each_fragment<First, Cols>(visit)
//     Calls `visit(row, col, fragment)` for this thread's share of the tile's columns from `First`
//     to `First + Cols`, both multiples of 16. `fragment` is a Vector<float, N> of N neighbours in
//     a row, where N is `Stage::fragment_cols` and divides `col`. `row` and `col` count from the
//     tile's corner. Every thread gets as many fragments. A warp's lanes all call it together.
//   stage.release()
//     Each thread calls it once, after its last read.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/tma.cuh"

namespace distmm {

template <class W, class Stage>
concept WritesTiles = requires(
    const ptx::TensorMap* c_tma_ops, typename W::template CTiles<Stage>& c_tiles, Stage& stage,
    Coord tile_coord, Shape shape, float alpha, const typename W::Params& params) {
  c_tiles.init();
  W::write_batched(c_tma_ops, c_tiles, stage, tile_coord, shape, alpha, params);
};

template <class W, class Stage>
concept HasStoreWarp =
    requires(const ptx::TensorMap* c_tma_ops, typename W::template CTiles<Stage>& c_tiles,
             Coord tile_coord, Shape shape, const typename W::Params& params) {
      W::send(c_tma_ops, c_tiles, tile_coord, shape, true, params);
    };

template <class W, class Stage>
concept HasEnter = requires(typename W::template CTiles<Stage>& c_tiles,
                            const typename W::Params& params) { bool{W::enter(c_tiles, params)}; };

template <class W, class Stage>
concept HasCollect = requires(typename W::template CTiles<Stage>& c_tiles,
                              const typename W::Params& params) { W::collect(c_tiles, params); };

template <class W, class Stage>
concept HasLeave = requires(typename W::template CTiles<Stage>& c_tiles,
                            const typename W::Params& params) { W::leave(c_tiles, params); };

template <class W, class Stage>
concept HasBarrierHooks = HasEnter<W, Stage> && HasCollect<W, Stage> && HasLeave<W, Stage>;

template <class W, class Stage>
concept OutputWriter =
    (W::num_peers >= 1) && WritesTiles<W, Stage> && (!W::needs_sync || HasBarrierHooks<W, Stage>);

// How many warps call `send`. Only the library's own writers may add the two spare warps.
template <class W>
constexpr int kStoreWarps = 1;

}  // namespace distmm
