// Runs the block reducer's calls back to back, with no barrier between them.
#pragma once

#include "reduce/block_reducer.cuh"

namespace distmm {

// Digits of a number, in bases 3, 5, 7 and so on, modulo T. Joins associate but don't commute.
template <class T, int Bases>
struct Digits {
  T value[Bases], scale[Bases];

  DISTMM_DEVICE static Digits of(int digit) {
    Digits digits;
    for (int i = 0; i < Bases; ++i) {
      digits.value[i] = digit;
      digits.scale[i] = 2 * i + 3;
    }
    return digits;
  }

  DISTMM_DEVICE void join(const Digits& next) {
    for (int i = 0; i < Bases; ++i) {
      value[i] = u32{value[i]} * next.scale[i] + next.value[i];
      scale[i] = u32{scale[i]} * next.scale[i];
    }
  }
};

struct Reductions {
  const int* inputs;  // [round][thread]
  i64* results;       // [round][thread][kResults]
  int rounds;
};

constexpr int kResults = 9;

// The sum of the number's values in all its bases.
template <class State, ReducePath Path = ReducePath::by_size, class Reducer>
DISTMM_DEVICE i64 read_digits(const Reducer& reducer, int digit) {
  State state = State::of(digit);
  reducer.template generic<Path>(state);
  i64 total = 0;
  for (const auto value : state.value) total += value;
  return total;
}

template <class Reducer>
DISTMM_DEVICE void reduce_all(const Reducer& reducer, const Reductions& io) {
  int result = 0;
  const auto repeat = [&](auto reduce) {
    for (int round = 0; round < io.rounds; ++round) {
      const int at = round * ptx::block_threads() + ptx::thread_index();
      io.results[at * kResults + result] = reduce(io.inputs[at]);
    }
    ++result;
  };
  repeat([&](int x) { return reducer.sum(float(x)); });
  repeat([&](int x) { return reducer.sum(x * 0x1234567891ll); });
  repeat([&](int x) { return reducer.max(float(x)); });
  repeat([&](int x) { return reducer.min(x * 0x40000001ll); });
  repeat([&](int x) { return read_digits<Digits<u16, 1>>(reducer, x); });
  repeat([&](int x) { return read_digits<Digits<u32, 2>>(reducer, x); });
  repeat([&](int x) { return read_digits<Digits<u32, 3>>(reducer, x); });
  repeat([&](int x) { return read_digits<Digits<u32, 5>>(reducer, x); });
  repeat([&](int x) { return read_digits<Digits<u32, 3>, ReducePath::shuffle>(reducer, x); });
}

template <int Threads>
DISTMM_DEVICE void whole_block_kernel(const Reductions& io) {
  reduce_all(BlockReducer<Threads>{}, io);
}

template <int First, int Second>
struct TeamScratch {
  ReducerScratch<First, Digits<u32, 5>> first;
  ReducerScratch<Second, Digits<u32, 5>> second;
};

// Warp 0 waits at the block's barrier while two teams of the later warps reduce.
template <int First, int Second>
DISTMM_DEVICE void two_teams_kernel(const Reductions& io) {
  auto& scratch = ptx::dynamic_shared<TeamScratch<First, Second>>();
  constexpr int second_warp = 1 + First / kWarpSize;
  const int warp = ptx::thread_index() / kWarpSize;
  if (warp >= second_warp) {
    reduce_all(BlockReducer(scratch.second, 15, second_warp), io);
  } else if (warp >= 1) {
    reduce_all(BlockReducer(scratch.first, 1, 1), io);
  }
  ptx::block_sync();
}

}  // namespace distmm
