// Small copies from global to shared memory, which no register waits for. Unlike TMA's, they
// need no proxy fence after the thread's earlier accesses. sm_90 and later.
#pragma once

#include "mbarrier.cuh"

namespace distmm::ptx {

// Copies the aligned word that holds `*from`, since nothing smaller can be copied.
template <class T>
DISTMM_DEVICE void copy_word_async(void* to, const T* from) {
  const u64 word = reinterpret_cast<u64>(from) & ~u64{sizeof(T) < 4 ? 3 : 0};
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(word)
               : "memory");
}

// Copies 16 aligned bytes past L1. Unless they `exist`, it reads nothing and writes zeros.
DISTMM_DEVICE void copy_vector_async(void* to, const void* from, bool exist) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(u32{exist})
      : "memory");
}

// One of the barrier's arrivals, which happens once this thread's copies have landed.
DISTMM_DEVICE void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

DISTMM_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace distmm::ptx
