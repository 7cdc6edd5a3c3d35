#pragma once

#include "ptx/base.cuh"
#include "ptx/mbarrier.cuh"

namespace distmm::ptx {

DISTMM_DEVICE int cluster_blocks() { return model::cluster_blocks(); }
DISTMM_DEVICE int block_in_cluster() { return block_index() % cluster_blocks(); }
DISTMM_DEVICE int cluster_index() { return block_index() / cluster_blocks(); }
DISTMM_DEVICE int grid_clusters() { return grid_blocks() / cluster_blocks(); }

DISTMM_DEVICE void store_async_cluster(void* to, const Vector<float, 4>& v, Mbarrier& landed,
                                       u32 block) {
  model::store_async(to, &v, &landed, block);
}

DISTMM_DEVICE bool mbarrier_try_wait_cluster(Mbarrier& barrier, u32 parity) {
  return model::mbarrier_try_wait(&barrier, parity);
}

}  // namespace distmm::ptx
