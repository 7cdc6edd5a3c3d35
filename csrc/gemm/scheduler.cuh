// The contract between the kernel and its scheduler, which says what each block computes: which
// tiles, which part of K for each, and whether the block hands the result to the writer.
// dense_scheduler.cuh is the smallest example.
//
// A scheduler is a class template over the mainloop. Its one object lives in shared memory. It has:
//
//   init()
//     One thread calls it before the block's first barrier.
//   schedule<MayBeLeft>(order, problem, roll)
//     Every thread calls it first, so it can't read `roll` or the scheduler's members yet. `order`
//     is a kernel parameter of any type that the scheduler likes. The kernel doesn't look into it.
//     Unless `roll` finds all blocks present, those that run must share the work out between them:
//     all of it if a cluster's home work `MayBeLeft` to others, else all but the home work.
//
// The warps of a block are at different tiles at any moment. So the schedule gives each role a
// *walk* of its own, which is a cursor over the block's work:
//
//   loads()    For the load warp, which gets to each tile first.
//   sums()     For each thread that reads the accumulator. On Blackwell the one thread that
//              multiplies has one too, and is never behind those.
//   stores()   For the store warp, which gets to each tile last. It stays unused in a block that
//              doesn't write.
//   gathers()  For the gather warps, if the tile has them. It has `k_range()` too.
//
// It may also have `spare(warp)`, for other work that needs no tile. The two spare warps call it,
// as warp 0 and 1.
//
// Making a walk must have no effect. The blocks of a cluster must have equally many tiles. A
// cluster with no home work would never draw any, so a launch has no more clusters than units of
// work. Every walk has:
//
//   start()     Is called once, after the block's first barrier and before `done`. It may wait.
//   done()      Says whether the work has run out.
//   tile()      Gives the first element of the current tile.
//   shape()     Gives the bounds of the product that the tile is part of. For a trimmed tile
//               (gemm/trim.cuh), the columns end where the tile does.
//   advance()   Moves on. It may wait for the roll call, and for the load walk to move on.
//   splits()    Says how many blocks of a cluster share each tile's K.
//   writes()    Says whether this block is one of those that call the writer.
//
// The load walk, which a whole warp uses together, also has:
//
//   k_range()      Gives the part of K to load, which is never empty. It is called once a tile,
//                  and once more where a loader has b loaded first.
//   split()        Says which of the `splits()` blocks this is.
//   find_tile()    Is optional, for a walk that knows its first tile without the other threads. It
//                  is called before `start`, and before the first barrier. A second warp may call
//                  it, `done` and `tile` on a copy of the walk, to prefetch operands. `start` may
//                  still move the walk to another tile, if home work `MayBeLeft`. Else such a
//                  scheduler's walks may start while the launch before still runs.
//
// The sum walk also has:
//
//   count_stages(wait)   Says how many stages that range has. The threads that multiply call it
//                        once a tile. `wait()` returns when the first stage has landed, and what
//                        the load walk wrote in `k_range` can then be read.
//   rows_left()          Gives `shape().m - tile().row`.
//   trim()               Gives the problem's, for trimmed tiles.
//   shape(tile)          Is `shape()`, for those too, without finding the tile again.
//
// Whole warps start their walks and move them on. The store warp does so before it stores a tile,
// to learn whether that is the last.
#pragma once

#include "gemm/problem.cuh"

namespace distmm {

// A part of K: every `splits()`th stage from element `begin` on that starts before element `end`.
struct KRange {
  int begin, end;
  int stages;  // how many that makes
};

template <class T>
concept AnyWalk = requires(T walk) {
  walk.start();
  bool{walk.done()};
  Coord{walk.tile()};
  Shape{walk.shape()};
  walk.advance();
  int{walk.splits()};
  bool{walk.writes()};
};

template <class T>
concept LoadWalk = AnyWalk<T> && requires(T walk) {
  int{walk.split()};
  KRange{walk.k_range()};
};

template <class T>
concept SumWalk = AnyWalk<T> && requires(T walk, void (&wait)()) {
  int{walk.count_stages(wait)};
  int{walk.rows_left()};
};

template <class T, class Order>
concept TileScheduler =
    requires(T scheduler, const Order& order, const Problem& problem, const RollCall& roll) {
      scheduler.init();
      { scheduler.template schedule<false>(order, problem, roll).loads() } -> LoadWalk;
      { scheduler.template schedule<false>(order, problem, roll).sums() } -> SumWalk;
      { scheduler.template schedule<false>(order, problem, roll).stores() } -> AnyWalk;
    };

}  // namespace distmm
