// Runs reductions back to back, in place, on arrays of [team][round][thread].
#include "ptx/clock.cuh"
#include "reduce/block_reducer.cuh"
#include "reduce/monoids.cuh"

struct Arrays {
  void* of_case[64];
  int rounds;
};

// A polynomial hash, which changes if any part is out of order, missing or repeated. Its size is
// any multiple of the size of a Part, from 2 on.
template <class Part, int N>
struct Hash {
  Part scale;
  Part digits[N - 1];

  Hash() = delete;

  DISTMM_DEVICE void join(const Hash& next) {
    DISTMM_UNROLL
    for (int i = 0; i < N - 1; ++i) digits[i] = u32{digits[i]} * next.scale + next.digits[i];
    scale = u32{scale} * next.scale;
  }
};

struct TakeSum {
  DISTMM_DEVICE static void apply(auto reducer, auto& x) { x = reducer.sum(x); }
};
struct TakeMax {
  DISTMM_DEVICE static void apply(auto reducer, auto& x) { x = reducer.max(x); }
};
struct TakeMin {
  DISTMM_DEVICE static void apply(auto reducer, auto& x) { x = reducer.min(x); }
};
struct TakeJoin {
  DISTMM_DEVICE static void apply(auto reducer, auto& x) { reducer.generic(x); }
};
template <ReducePath Path>
struct TakeJoinBy {
  DISTMM_DEVICE static void apply(auto reducer, auto& x) { reducer.template generic<Path>(x); }
};

// These two start from a value, or from nothing where the second float is 0.
struct TakeMoments {
  DISTMM_DEVICE static void apply(auto reducer, Vector<float, 2>& x) {
    auto state = x[1] == 0 ? Welford<>::identity() : Welford<>::of(x[0]);
    reducer.generic(state);
    x = {{state.mean, state.variance()}};
  }
};
struct TakeSoftmax {
  DISTMM_DEVICE static void apply(auto reducer, Vector<float, 2>& x) {
    auto state = x[1] == 0 ? OnlineSoftmax::identity() : OnlineSoftmax::of(x[0]);
    reducer.generic(state);
    x = {{state.log_sum_exp(), state.probability(1)}};
  }
};

// A negative index stands for nothing.
struct TakeArgMax {
  template <class State>
  DISTMM_DEVICE static void apply(auto reducer, State& x) {
    x = x.index < 0 ? State::identity() : State::of(x.value, x.index);
    reducer.generic(x);
  }
};

struct Place {
  int threads;
  int team;
  int rank;
};

template <class Take, class T>
DISTMM_DEVICE void run_case(auto reducer, Place place, void* array, int rounds) {
  DISTMM_NO_UNROLL
  for (int round = 0; round < rounds; ++round) {
    T& item = static_cast<T*>(array)[(place.team * rounds + round) * place.threads + place.rank];
    T x = item;
    // Warps arrive in a different order each round.
    if ((place.rank / kWarpSize + round) % 3 == 0) ptx::sleep(500);
    Take::apply(reducer, x);
    item = x;
  }
}

// Each of these calls `cases(reducer, place)` on the threads of its teams.

template <int Threads>
DISTMM_DEVICE void whole_block(auto cases) {
  cases(BlockReducer<Threads>{}, Place{Threads, ptx::block_index(), ptx::thread_index()});
}

template <int Threads>
using Scratch = ReducerScratch<Threads, double, Hash<u32, 16>>;

// One team of all but the first warp, which waits at the block's barrier.
template <int Threads>
DISTMM_DEVICE void last_warps(auto cases) {
  const int rank = ptx::thread_index() - kWarpSize;
  if (rank >= 0) {
    BlockReducer reducer(ptx::dynamic_shared<Scratch<Threads>>(), 15, 1);
    cases(reducer, Place{Threads, ptx::block_index(), rank});
  }
  ptx::block_sync();
}

// Two teams at once, and a last warp that waits at the block's barrier.
template <int Threads>
DISTMM_DEVICE void two_teams(auto cases) {
  const int team = ptx::thread_index() / Threads;
  if (team < 2) {
    auto& scratch = ptx::dynamic_shared<Scratch<Threads>[2]>()[team];
    BlockReducer reducer(scratch, 1 + team, team * Threads / kWarpSize);
    cases(reducer, Place{Threads, 2 * ptx::block_index() + team, ptx::thread_index() % Threads});
  }
  ptx::block_sync();
}
