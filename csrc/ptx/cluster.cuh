// A block's place in its cluster, and stores to another block's shared memory. sm_90 and later.
#pragma once

#include "base.cuh"
#include "mbarrier.cuh"

namespace distmm::ptx {

// A launch without clusters counts as one whose clusters are single blocks.
DISTMM_DEVICE int cluster_blocks() {
  int count;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(count));
  return count;
}
DISTMM_DEVICE int block_in_cluster() {
  int index;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(index));
  return index;
}
DISTMM_DEVICE int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}
DISTMM_DEVICE int grid_clusters() {
  int count;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

// Stores at the same offset in block `block` of this cluster, and counts the bytes on that block's
// barrier.
DISTMM_DEVICE void store_async_cluster(void* to, const Vector<float, 4>& v, Mbarrier& landed,
                                       u32 block) {
  asm volatile(
      "{ .reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %2;"
      " mapa.shared::cluster.u32 landed, %1, %2;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [to], {%3, %4, %5, %6}, [landed]; }" ::"r"(shared_address(to)),
      "r"(shared_address(&landed)), "r"(block), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
      : "memory");
}

// As mbarrier_try_wait, and acquires what other blocks of the cluster released.
DISTMM_DEVICE bool mbarrier_try_wait_cluster(Mbarrier& barrier, u32 parity) {
  u32 complete;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
      " selp.u32 %0, 1, 0, p; }"
      : "=r"(complete)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return complete;
}

}  // namespace distmm::ptx
