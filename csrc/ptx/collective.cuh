// What a reduction needs: exchanges among a warp's first lanes, named barriers, static shared
// memory, and two elementary functions.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

// Exactly the first `Lanes` lanes of a warp make each call that takes this parameter.
template <int Lanes>
constexpr u32 kFirstLanes = 0xffffffff >> (kWarpSize - Lanes);

// The word of the lane `distance` above, or this lane's own if that is not among the `Lanes`.
template <int Lanes>
DISTMM_DEVICE u32 shuffle_down(u32 word, int distance) {
  u32 found;
  asm volatile("shfl.sync.down.b32 %0, %1, %2, %3, %4;"
               : "=r"(found)
               : "r"(word), "r"(distance), "n"(Lanes - 1), "n"(kFirstLanes<Lanes>));
  return found;
}

// Lane 0's word.
template <int Lanes>
DISTMM_DEVICE u32 shuffle_first(u32 word) {
  return __shfl_sync(kFirstLanes<Lanes>, word, 0);
}

// Also orders these lanes' memory accesses.
template <int Lanes>
DISTMM_DEVICE void lanes_sync() {
  __syncwarp(kFirstLanes<Lanes>);
}

#if __CUDA_ARCH__ >= 800
constexpr bool kHasRedux = true;
#else
constexpr bool kHasRedux = false;
#endif

// One-instruction reductions of an int or a u32, if kHasRedux. Every lane gets the result.
template <int Lanes, class T>
DISTMM_DEVICE T redux_add(T value) {
  return __reduce_add_sync(kFirstLanes<Lanes>, value);
}
template <int Lanes>
DISTMM_DEVICE u32 redux_or(u32 value) {
  return __reduce_or_sync(kFirstLanes<Lanes>, value);
}
template <int Lanes, class T>
DISTMM_DEVICE T redux_max(T value) {
  return __reduce_max_sync(kFirstLanes<Lanes>, value);
}
template <int Lanes, class T>
DISTMM_DEVICE T redux_min(T value) {
  return __reduce_min_sync(kFirstLanes<Lanes>, value);
}

// Waits until `warps` warps have reached barrier `id` (0 to 15), and orders their memory accesses.
// A block's partial last warp counts as one. block_sync uses barrier 0.
DISTMM_DEVICE void named_barrier_sync(int id, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(warps * kWarpSize) : "memory");
}

// The block's one uninitialised T in static shared memory.
template <class T>
DISTMM_DEVICE T& static_shared() {
  __shared__ T object;
  // On sm_90 the address comes from a slow special register. Hiding its origin keeps the compiler
  // from reading that again in each branch.
  u32 address = shared_address(&object);
  asm("" : "+r"(address));
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

DISTMM_DEVICE float exp(float x) { return expf(x); }
DISTMM_DEVICE float log(float x) { return logf(x); }

// On a whole warp: the same object in shared memory, whose address then stays in a uniform
// register. A loop would else read it from a special register each time round, which is slow.
template <class T>
DISTMM_DEVICE T& held_uniform(T& object) {
  return *static_cast<T*>(__cvta_shared_to_generic(redux_max<kWarpSize>(shared_address(&object))));
}

}  // namespace distmm::ptx
