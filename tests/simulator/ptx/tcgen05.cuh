#pragma once

#include "ptx/base.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"

namespace distmm::ptx {

template <int Blocks>
DISTMM_DEVICE void tcgen05_alloc(u32& result, u32 columns) {
  model::tcgen05_alloc(Blocks, &result, columns);
}
template <int Blocks>
DISTMM_DEVICE void tcgen05_relinquish() {
  model::tcgen05_relinquish(Blocks);
}
template <int Blocks>
DISTMM_DEVICE void tcgen05_dealloc(u32 address, u32 columns) {
  model::tcgen05_dealloc(Blocks, address, columns);
}

DISTMM_DEVICE void tcgen05_fence_before_sync() { model::tcgen05_fence_before(); }
DISTMM_DEVICE void tcgen05_fence_after_sync() { model::tcgen05_fence_after(); }

template <class Element, int Blocks>
DISTMM_DEVICE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, bool add) {
  constexpr auto kind = sizeof(Element) == 1 ? model::MmaKind::f8f6f4 : model::MmaKind::f16;
  model::tcgen05_mma(Blocks, kind, d, a, b, instruction, add);
}
template <int Blocks>
DISTMM_DEVICE void tcgen05_commit(Mbarrier& done) {
  model::tcgen05_commit(Blocks, &done, Blocks == 1 ? 0 : 0b11);
}

DISTMM_DEVICE void tcgen05_load(float (&to)[8], u32 address) {
  model::tcgen05_load_16x256b(to, address, 2);
}
DISTMM_DEVICE void tcgen05_wait_loads() { model::tcgen05_wait_loads(); }

DISTMM_DEVICE void mbarrier_arrive_expect_pair(Mbarrier& barrier, u32 bytes) {
  model::mbarrier_arrive_remote(&barrier, 0, bytes);
}
DISTMM_DEVICE void tma_load_pair(void* to, const TensorMap& map, Mbarrier& landed, int x, int y,
                                 int z) {
  model::tensor_load_in_pair(to, &map, &landed, {3, {x, y, z}}, 0);
}

DISTMM_DEVICE void tma_load_pair(void* to, const TensorMap& map, Mbarrier& landed, int x, int y,
                                 int z, int w) {
  model::tensor_load_in_pair(to, &map, &landed, {4, {x, y, z, w}}, 0);
}

}  // namespace distmm::ptx
