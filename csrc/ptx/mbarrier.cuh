// Shared-memory barriers with phases and byte counts. sm_90 and later.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

struct Mbarrier {
  u64 state;
};

DISTMM_DEVICE void mbarrier_init(Mbarrier& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

// Orders this thread's mbarrier_init calls before the next cluster barrier, even a relaxed one.
DISTMM_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DISTMM_DEVICE void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Arrives on the same barrier in block `block` of this cluster. Its release covers only this
// block, so it can say that a buffer is free but can't publish data.
DISTMM_DEVICE void mbarrier_arrive_cluster(Mbarrier& barrier, u32 block) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&barrier)),
      "r"(block)
      : "memory");
}

DISTMM_DEVICE void mbarrier_arrive_expect(Mbarrier& barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// Whether the phase of this parity is complete. May suspend the thread for a short time.
DISTMM_DEVICE bool mbarrier_try_wait(Mbarrier& barrier, u32 parity) {
  u32 complete;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
      " selp.u32 %0, 1, 0, p; }"
      : "=r"(complete)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return complete;
}

}  // namespace distmm::ptx
