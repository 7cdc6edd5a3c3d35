// Blackwell's tensor cores, their memory, and the loads that feed a pair of blocks. sm_100a only.
//
// `Blocks` is 1, or 2 for a pair: a cluster whose first block issues the instructions of both. A
// kernel uses one value throughout. An address in tensor memory is its lane << 16 | its column.
#pragma once

#include "base.cuh"
#include "mbarrier.cuh"
#include "tma.cuh"

namespace distmm::ptx {

// On one whole warp of each block; a pair's blocks must both have started. `columns` is a power of
// two from 32 to 512. Writes the address to `result`, in shared memory.
template <int Blocks>
DISTMM_DEVICE void tcgen05_alloc(u32& result, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                   shared_address(&result)),
               "r"(columns), "n"(Blocks)
               : "memory");
}

// Promises that the block will allocate no more.
template <int Blocks>
DISTMM_DEVICE void tcgen05_relinquish() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(Blocks)
               : "memory");
}

template <int Blocks>
DISTMM_DEVICE void tcgen05_dealloc(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address),
               "r"(columns), "n"(Blocks)
               : "memory");
}

// A barrier orders accesses to tensor memory only with these on its two sides.
DISTMM_DEVICE void tcgen05_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
DISTMM_DEVICE void tcgen05_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// On one thread: d = a * b (+ d if `add`), for 32 bytes of K. `a` and `b` are shared-memory
// descriptors, and `instruction` gives the shape, the formats and the layouts.
template <class Element, int Blocks>
DISTMM_DEVICE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, bool add) {
#define DISTMM_TCGEN05_MMA(kind)                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.cta_group::%5." kind \
               " [%0], %1, %2, %3, p; }" ::"r"(d),                                     \
               "l"(a), "l"(b), "r"(instruction), "r"(int{add}), "n"(Blocks)            \
               : "memory")
  if constexpr (sizeof(Element) == 1) {
    DISTMM_TCGEN05_MMA("kind::f8f6f4");
  } else {
    DISTMM_TCGEN05_MMA("kind::f16");
  }
#undef DISTMM_TCGEN05_MMA
}

// Arrives on `done`, in each of the blocks, once this thread's earlier MMAs are complete.
template <int Blocks>
DISTMM_DEVICE void tcgen05_commit(Mbarrier& done) {
  if constexpr (Blocks == 1) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
            shared_address(&done))
        : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
        " [%0], %1;" ::"r"(shared_address(&done)),
        "h"(u16{0b11})
        : "memory");
  }
}

// On a whole warp: 16 lanes by 16 columns, of the 32 lanes that are warp w's, from 32 * (w % 4) on.
// Thread t gets lane t / 4 + i / 2 % 2 * 8 and column i / 4 * 8 + t % 4 * 2 + i % 2 in `to[i]`.
DISTMM_DEVICE void tcgen05_load(float (&to)[8], u32 address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]), "=f"(to[4]), "=f"(to[5]),
                 "=f"(to[6]), "=f"(to[7])
               : "r"(address)
               : "memory");
}

// On a whole warp: its earlier loads are complete.
DISTMM_DEVICE void tcgen05_wait_loads() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

// As mbarrier_arrive_expect, on the same barrier in the pair's first block.
DISTMM_DEVICE void mbarrier_arrive_expect_pair(Mbarrier& barrier, u32 bytes) {
  asm volatile(
      "{ .reg .b32 first; mapa.shared::cluster.u32 first, %0, 0;"
      " mbarrier.arrive.expect_tx.shared::cluster.b64 _, [first], %1; }" ::"r"(
          shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// Lands in this block, and signals the same barrier in the pair's first.
DISTMM_DEVICE void tma_load_pair(void* to, const TensorMap& map, Mbarrier& landed, int x, int y,
                                 int z) {
  asm volatile(
      "{ .reg .b32 first; mapa.shared::cluster.u32 first, %2, 0;"
      " cp.async.bulk.tensor.3d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [first]; }" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&landed)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DISTMM_DEVICE void tma_load_pair(void* to, const TensorMap& map, Mbarrier& landed, int x, int y,
                                 int z, int w) {
  asm volatile(
      "{ .reg .b32 first; mapa.shared::cluster.u32 first, %2, 0;"
      " cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [first]; }" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&landed)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

}  // namespace distmm::ptx
