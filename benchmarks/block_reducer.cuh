// Chains of dependent block reductions, by BlockReducer and by CUB, for block_reducer.py.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cuda/functional>

#include "reduce/block_reducer.cuh"
#include "reduce/monoids.cuh"

using namespace distmm;

// A workload makes a thread's State from its input and the last result's digest, and names the
// reduction for each side. CUB gets its own operators, for which it has special code.

template <class T>
struct SumOf {
  using State = T;
  using Digest = T;
  using CubOperator = cuda::std::plus<>;
  DISTMM_DEVICE static T make(T x, T last) {
    if constexpr (cuda::std::is_integral_v<T>) {
      return x ^ last;
    } else {
      return x + last * T{1.0 / 2048};
    }
  }
  DISTMM_DEVICE static T digest(T state) { return state; }
  template <ReducePath, class Reducer>
  DISTMM_DEVICE static void reduce(Reducer reducer, T& state) {
    state = reducer.sum(state);
  }
};

struct MaxOfFloat {
  using State = float;
  using Digest = float;
  using CubOperator = cuda::maximum<>;
  DISTMM_DEVICE static float make(float x, float last) { return x + last / 2; }
  DISTMM_DEVICE static float digest(float state) { return state; }
  template <ReducePath, class Reducer>
  DISTMM_DEVICE static void reduce(Reducer reducer, float& state) {
    state = reducer.max(state);
  }
};

template <class S>
struct Joined {
  using State = S;
  using Digest = float;
  struct CubOperator {
    DISTMM_DEVICE S operator()(S state, const S& next) const {
      state.join(next);
      return state;
    }
  };
  template <ReducePath Path, class Reducer>
  DISTMM_DEVICE static void reduce(Reducer reducer, S& state) {
    reducer.template generic<Path>(state);
  }
};

struct Moments : Joined<Welford<>> {
  // A count that the compiler can't know, as in a row of any length.
  DISTMM_DEVICE static State make(float x, float last) {
    return {x < 512 ? 1.f : 2.f, x + last / 2, 0};
  }
  DISTMM_DEVICE static float digest(State s) { return s.mean + (s.m2 / 1024 + s.count) / 1024; }
};

struct Largest : Joined<ArgMax<>> {
  DISTMM_DEVICE static State make(float x, float last) {
    return State::of(x + last / 2, ptx::thread_index());
  }
  DISTMM_DEVICE static float digest(State s) { return s.value + s.index; }
};

struct Softmax : Joined<OnlineSoftmax> {
  DISTMM_DEVICE static State make(float x, float last) { return State::of(x / 256 + last / 2); }
  DISTMM_DEVICE static float digest(State s) { return s.max + s.sum / 64; }
};

template <int N>
struct Floats {
  float values[N];
  DISTMM_DEVICE void join(const Floats& next) {
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) values[i] += next.values[i];
  }
};

template <int N>
struct SumOfWords : Joined<Floats<N>> {
  DISTMM_DEVICE static Floats<N> make(float x, float last) {
    Floats<N> state;
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) state.values[i] = x + last * ((i + 1.f) / (2048 * N * N));
    return state;
  }
  DISTMM_DEVICE static float digest(const Floats<N>& state) {
    float total = state.values[0];
    DISTMM_UNROLL
    for (int i = 1; i < N; ++i) total += state.values[i];
    return total;
  }
};

template <ReducePath Path>
struct Ours {
  template <int Threads, class Work>
  DISTMM_DEVICE static void reduce(typename Work::State& state) {
    Work::template reduce<Path>(BlockReducer<Threads>{}, state);
  }
};

// CUB's default algorithm. The broadcast's barrier also frees its storage for the next call.
struct Cub {
  template <int Threads, class Work>
  DISTMM_DEVICE static void reduce(typename Work::State& state) {
    using State = typename Work::State;
    using Reduce = cub::BlockReduce<State, Threads>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ State result;
    const State total = Reduce(storage).Reduce(state, typename Work::CubOperator{});
    if (threadIdx.x == 0) result = total;
    __syncthreads();
    state = result;
  }
};

template <int Threads, class Work, class Side>
DISTMM_DEVICE void chain(const float* inputs, double* outputs, int calls) {
  const int at = blockIdx.x * Threads + threadIdx.x;
  const auto x = static_cast<typename Work::Digest>(inputs[at]);
  typename Work::Digest last = 0;
  DISTMM_NO_UNROLL
  for (int i = 0; i < calls; ++i) {
    auto state = Work::make(x, last);
    Side::template reduce<Threads, Work>(state);
    last = Work::digest(state);
  }
  outputs[at] = last;
}
