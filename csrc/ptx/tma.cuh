// Copies by the tensor memory accelerator, and the fences between it (the async proxy) and ordinary
// accesses. Coordinates run from the innermost dimension outwards. sm_90 and later.
#pragma once

#include "base.cuh"
#include "mbarrier.cuh"

namespace distmm::ptx {

// The driver's CUtensorMap.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

DISTMM_DEVICE void tma_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Brings a box into L2, which is coherent, so this orders nothing and races with nothing.
DISTMM_DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z)
               : "memory");
}

// How L2 is to treat the lines that a load brings in. It is only a hint.
struct CachePolicy {
  u64 bits;
};

// Lines that are read `once` are the first to be evicted, so they push little else out. Others are
// treated as with no hint. `evict_normal` is not that: it slows lines that many SMs read.
DISTMM_DEVICE CachePolicy cache_policy(bool once) {
  u64 first, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(usual));
  return {once ? first : usual};
}

DISTMM_DEVICE void tma_load(void* to, const TensorMap& map, Mbarrier& landed, CachePolicy policy,
                            int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&landed)), "r"(x), "r"(y), "r"(z), "l"(policy.bits)
      : "memory");
}

DISTMM_DEVICE void tma_load(void* to, const TensorMap& map, Mbarrier& landed, CachePolicy policy,
                            int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&landed)), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy.bits)
      : "memory");
}

// Lands at the same offset, and signals the same barrier, in each block of the mask.
DISTMM_DEVICE void tma_load_multicast(void* to, const TensorMap& map, Mbarrier& landed,
                                      CachePolicy policy, int x, int y, int z, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6, %7;" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(shared_address(&landed)), "r"(x), "r"(y), "r"(z), "h"(blocks), "l"(policy.bits)
      : "memory");
}

DISTMM_DEVICE void tma_store(const TensorMap& map, const void* from, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(shared_address(from)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Groups belong to the thread that issued the stores.
DISTMM_DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// All but the newest `Pending` groups have read their source. Their writes may be in flight.
template <int Pending>
DISTMM_DEVICE void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Every group's writes are complete.
DISTMM_DEVICE void tma_wait_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DISTMM_DEVICE void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DISTMM_DEVICE void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace distmm::ptx
