// The contract between the kernel and its scheduler, which says what each block computes: which
// tiles, which part of K for each, and whether the block hands the result to the writer.
// dense_scheduler.cuh is the smallest example.
//
// A scheduler is a class template over the mainloop. Its one object lives in shared memory, where
// an empty one takes no room. It has:
//
//   init()                     One thread calls it before the block's first barrier.
//   schedule(order, problem)   Every thread calls it first, so it can't read the scheduler's
//                              members yet. `order` is a kernel parameter of any type that the
//                              scheduler likes. The kernel doesn't look into it.
//
// The warps of a block are at different tiles at any moment. So the schedule gives each role a
// *walk* of its own, which is a cursor over the block's work:
//
//   loads()    For the load warp, which gets to each tile first.
//   sums()     For each thread that reads the accumulator. On Blackwell the one thread that
//              multiplies has one too, and is never behind those.
//   stores()   For the store warp, which gets to each tile last. It stays unused in a block that
//              doesn't write.
//
// Making a walk must have no effect. The blocks of a cluster must have equally many tiles.
// Every walk has:
//
//   start()     Is called once, after the block's first barrier and before `done`.
//   done()      Says whether the work has run out. It may wait for the load walk to get there.
//   tile()      Gives the first element of the current tile.
//   shape()     Gives the bounds of the product that the tile is part of.
//   advance()   Moves on. Only the load walk may wait here.
//   splits()    Says how many blocks of a cluster share each tile's K.
//   writes()    Says whether this block is the one of those that calls the writer.
//
// The load walk, which a whole warp uses together, also has:
//
//   k_range()      Gives the part of K to load, which is never empty. It is called once a tile.
//   split()        Says which of the `splits()` blocks this is.
//   find_tile()    Is optional, for a walk that knows its first tile without the other threads. It
//                  is called before `start`, unless there is no tile. `done`, `tile` and it may
//                  then be called before the first barrier, so that operands can be prefetched.
//
// The sum walk also has:
//
//   count_stages(wait)   Says how many stages that range has. The threads that multiply call it
//                        once a tile. `wait()` returns when the first stage has landed, and what
//                        the load walk wrote in `k_range` can then be read.
//   rows_left()          Gives `shape().m - tile().row`.
//   resume(sums)         Returns true if it has filled the thread's sums with values to add to.
//   hand_over(sums)      Returns true if it has taken the sums, so that the writer doesn't get
//                        them. The store walk leaves such a tile out.
//
// A mainloop calls the last two only if it sets `resumes_sums`, and then whole warps use the walk
// together. With any other mainloop a thread may be alone.
//
// The store walk, which a whole warp uses together, also has:
//
//   last()    Says whether no tile follows this one.
//   scout()   Gives a second cursor, with `done`, `tile`, `shape` and `advance`. That is asked
//             about the next tile at the furthest, and may never be used.
#pragma once

#include "gemm/problem.cuh"

namespace distmm {

// A part of K: every `splits()`th stage from element `begin` on that starts before element `end`.
struct KRange {
  int begin, end;
  int stages;  // how many that makes
};

template <class T>
concept TileCursor = requires(T cursor) {
  bool{cursor.done()};
  Coord{cursor.tile()};
  Shape{cursor.shape()};
  cursor.advance();
};

template <class T>
concept AnyWalk = TileCursor<T> && requires(T walk) {
  walk.start();
  int{walk.splits()};
  bool{walk.writes()};
};

template <class T>
concept LoadWalk = AnyWalk<T> && requires(T walk) {
  int{walk.split()};
  KRange{walk.k_range()};
};

template <class T>
concept SumWalk = AnyWalk<T> && requires(T walk, void (&wait)(), float (&sums)[4]) {
  int{walk.count_stages(wait)};
  int{walk.rows_left()};
  bool{walk.resume(sums)};
  bool{walk.hand_over(sums)};
};

template <class T>
concept StoreWalk = AnyWalk<T> && requires(T walk) {
  bool{walk.last()};
  { walk.scout() } -> TileCursor;
};

template <class T, class Order>
concept TileScheduler = requires(T scheduler, const Order& order, const Problem& problem) {
  scheduler.init();
  { scheduler.schedule(order, problem).loads() } -> LoadWalk;
  { scheduler.schedule(order, problem).sums() } -> SumWalk;
  { scheduler.schedule(order, problem).stores() } -> StoreWalk;
};

}  // namespace distmm
