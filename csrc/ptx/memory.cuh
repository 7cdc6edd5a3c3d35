// Loads, stores, atomics and fences, each named for its ordering and scope.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

DISTMM_DEVICE u64 load_acquire_sys(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DISTMM_DEVICE u64 load_relaxed_sys(const u64* address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DISTMM_DEVICE void store_release_sys(u64* address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DISTMM_DEVICE void store_relaxed_sys(u64* address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Two words of 64 bits. Each is accessed as a whole, but the ISA orders neither before the other.
DISTMM_DEVICE Bytes16 load_pair_relaxed_sys(const void* address) {
  Bytes16 v;
  asm volatile(
      "{ .reg .b64 a, b; ld.relaxed.sys.global.v2.b64 {a, b}, [%4];"
      " mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
      : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
      : "l"(address)
      : "memory");
  return v;
}

DISTMM_DEVICE void store_pair_relaxed_sys(void* address, const Bytes16& v) {
  asm volatile(
      "{ .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4};"
      " st.relaxed.sys.global.v2.b64 [%0], {a, b}; }" ::"l"(address),
      "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
      : "memory");
}

// Makes an acquire of each of this thread's earlier relaxed loads, which may overlap in time where
// acquire loads would go one by one. Before Hopper or CUDA 12.8, only the stronger fence exists.
DISTMM_DEVICE void fence_acquire_sys() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.sys;" ::: "memory");
#else
  asm volatile("fence.acq_rel.sys;" ::: "memory");
#endif
}

// Returns once this thread's stores have landed, on any GPU.
DISTMM_DEVICE void fence_sys() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// A weak load of data that is read once: it takes no room in L1.
DISTMM_DEVICE Bytes16 load_once(const void* address) {
  Bytes16 v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "l"(address)
               : "memory");
  return v;
}

// Brings a line into L2, which orders nothing and races with nothing.
DISTMM_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A weak write of unknown values to an aligned line of 128 bytes, which spares L2 writing it back.
DISTMM_DEVICE void discard_line(const void* address) {
#if __CUDA_ARCH__ >= 800
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
#endif
}

// A load of data that nothing writes during the launch, which the compiler may move or merge.
template <class T>
DISTMM_DEVICE T load_constant(const T* address) {
  if constexpr (sizeof(T) == 2) {
    return {__ldg(&address->bits)};
  } else {
    return __ldg(address);
  }
}

// Hides how an address was worked out. Accesses at constant offsets from it then share its
// registers, where the compiler would else keep part of each one's address through a loop.
template <class T>
DISTMM_DEVICE T* opaque(T* address) {
  asm("" : "+l"(address));
  return address;
}

// The same, anew at each use, so that nothing worked out from it is kept between uses.
template <class T>
DISTMM_DEVICE T* opaque_each_time(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// A weak store, possibly to another GPU.
DISTMM_DEVICE void store_weak(void* address, const Bytes16& v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v[0]), "r"(v[1]),
               "r"(v[2]), "r"(v[3])
               : "memory");
}

// The atomics return the old value, and are for this GPU's own memory: PCIe peers may lack them.
DISTMM_DEVICE u64 atomic_add_acq_rel_gpu(u64* address, u64 value) {
  u64 old;
  asm volatile("atom.add.acq_rel.gpu.global.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(address), "l"(value)
               : "memory");
  return old;
}

DISTMM_DEVICE u64 atomic_add_relaxed_gpu(u64* address, u64 value) {
  u64 old;
  asm volatile("atom.add.relaxed.gpu.global.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(address), "l"(value)
               : "memory");
  return old;
}

DISTMM_DEVICE u64 atomic_cas_relaxed_gpu(u64* address, u64 expected, u64 value) {
  u64 old;
  asm volatile("atom.cas.relaxed.gpu.global.b64 %0, [%1], %2, %3;"
               : "=l"(old)
               : "l"(address), "l"(expected), "l"(value)
               : "memory");
  return old;
}

DISTMM_DEVICE void store_release_gpu(u64* address, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DISTMM_DEVICE u64 load_acquire_gpu(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DISTMM_DEVICE u64 load_relaxed_gpu(const u64* address) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DISTMM_DEVICE void store_relaxed_gpu(u64* address, u64 value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DISTMM_DEVICE u32 load_relaxed_shared(const u32* address) {
  u32 value;
  asm volatile("ld.relaxed.cta.shared.u32 %0, [%1];"
               : "=r"(value)
               : "r"(shared_address(address))
               : "memory");
  return value;
}

DISTMM_DEVICE void store_relaxed_shared(u32* address, u32 value) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(address)), "r"(value)
               : "memory");
}

DISTMM_DEVICE u32 load_acquire_shared(const u32* address) {
  u32 value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
               : "=r"(value)
               : "r"(shared_address(address))
               : "memory");
  return value;
}

DISTMM_DEVICE void store_release_shared(u32* address, u32 value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(address)), "r"(value)
               : "memory");
}

DISTMM_DEVICE u32 atomic_add_shared(u32* address, u32 value) {
  u32 old;
  asm volatile("atom.shared.add.u32 %0, [%1], %2;"
               : "=r"(old)
               : "r"(shared_address(address)), "r"(value)
               : "memory");
  return old;
}

DISTMM_DEVICE u32 atomic_add_acq_rel_shared(u32* address, u32 value) {
  u32 old;
  asm volatile("atom.acq_rel.cta.shared.add.u32 %0, [%1], %2;"
               : "=r"(old)
               : "r"(shared_address(address)), "r"(value)
               : "memory");
  return old;
}

}  // namespace distmm::ptx
