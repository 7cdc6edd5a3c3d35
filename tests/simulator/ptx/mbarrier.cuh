#pragma once

#include "ptx/base.cuh"

namespace distmm::ptx {

struct Mbarrier {
  u64 state;
};

DISTMM_DEVICE void mbarrier_init(Mbarrier& barrier, u32 arrivals) {
  model::mbarrier_init(&barrier, arrivals);
}
DISTMM_DEVICE void fence_mbarrier_init() { model::fence_mbarrier_init(); }

DISTMM_DEVICE void mbarrier_arrive(Mbarrier& barrier) { model::mbarrier_arrive(&barrier, 0); }
DISTMM_DEVICE void mbarrier_arrive_cluster(Mbarrier& barrier, u32 block) {
  model::mbarrier_arrive_remote(&barrier, block);
}
DISTMM_DEVICE void mbarrier_arrive_expect(Mbarrier& barrier, u32 bytes) {
  model::mbarrier_arrive(&barrier, bytes);
}

DISTMM_DEVICE bool mbarrier_try_wait(Mbarrier& barrier, u32 parity) {
  return model::mbarrier_try_wait(&barrier, parity);
}

}  // namespace distmm::ptx
