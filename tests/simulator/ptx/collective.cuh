#pragma once

#include "ptx/base.cuh"

namespace distmm::ptx {

template <int Lanes>
constexpr u32 kFirstLanes = (u64{1} << Lanes) - 1;

// shfl.down with the clamp at the last of the lanes.
template <int Lanes>
DISTMM_DEVICE u32 shuffle_down(u32 word, int distance) {
  const int source = lane_index() + distance % kWarpSize;
  return model::shuffle(kFirstLanes<Lanes>, word, source < Lanes ? source : lane_index());
}
template <int Lanes>
DISTMM_DEVICE u32 shuffle_first(u32 word) {
  return model::shuffle(kFirstLanes<Lanes>, word, 0);
}
template <int Lanes>
DISTMM_DEVICE void lanes_sync() {
  model::warp_barrier(kFirstLanes<Lanes>);
}

constexpr bool kHasRedux = __CUDA_ARCH__ >= 800;

template <int Lanes, class T>
DISTMM_DEVICE T redux_add(T value) {
  return model::redux(kFirstLanes<Lanes>, value, [](u32 a, u32 b) { return a + b; });
}
template <int Lanes>
DISTMM_DEVICE u32 redux_or(u32 value) {
  return model::redux(kFirstLanes<Lanes>, value, [](u32 a, u32 b) { return a | b; });
}
template <int Lanes, class T>
DISTMM_DEVICE T redux_max(T value) {
  return model::redux(kFirstLanes<Lanes>, value, [](u32 a, u32 b) { return T(a) < T(b) ? b : a; });
}
template <int Lanes, class T>
DISTMM_DEVICE T redux_min(T value) {
  return model::redux(kFirstLanes<Lanes>, value, [](u32 a, u32 b) { return T(b) < T(a) ? b : a; });
}

DISTMM_DEVICE void named_barrier_sync(int id, int warps) {
  model::block_barrier(id, warps * kWarpSize);
}

template <class T>
DISTMM_DEVICE T& static_shared() {
  static_assert(alignof(T) <= 16);
  static char variable;
  return *static_cast<T*>(model::static_shared(&variable, sizeof(T)));
}

DISTMM_DEVICE float exp(float x) { return __builtin_expf(x); }
DISTMM_DEVICE float log(float x) { return __builtin_logf(x); }

template <class T>
DISTMM_DEVICE T& held_uniform(T& object) {
  return object;
}

}  // namespace distmm::ptx
