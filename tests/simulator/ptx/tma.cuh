#pragma once

#include "ptx/base.cuh"
#include "ptx/mbarrier.cuh"

namespace distmm::ptx {

struct alignas(128) TensorMap {
  u64 opaque[16];
};

DISTMM_DEVICE void tma_prefetch_map(const TensorMap& map) { model::prefetch_tensor_map(&map); }
DISTMM_DEVICE void tma_prefetch(const TensorMap& map, int, int, int) { tma_prefetch_map(map); }

struct CachePolicy {};
DISTMM_DEVICE CachePolicy cache_policy(bool) { return {}; }

DISTMM_DEVICE void tma_load(void* to, const TensorMap& map, Mbarrier& landed, CachePolicy, int x,
                            int y, int z) {
  model::tensor_load(to, &map, &landed, {3, {x, y, z}});
}
DISTMM_DEVICE void tma_load(void* to, const TensorMap& map, Mbarrier& landed, CachePolicy, int x,
                            int y, int z, int w) {
  model::tensor_load(to, &map, &landed, {4, {x, y, z, w}});
}
DISTMM_DEVICE void tma_load_multicast(void* to, const TensorMap& map, Mbarrier& landed, CachePolicy,
                                      int x, int y, int z, u16 blocks) {
  model::tensor_multicast(to, &map, &landed, {3, {x, y, z}}, blocks);
}
DISTMM_DEVICE void tma_store(const TensorMap& map, const void* from, int x, int y, int z, int w) {
  model::tensor_store(&map, from, {4, {x, y, z, w}});
}

DISTMM_DEVICE void tma_commit() { model::bulk_commit(); }
template <int Pending>
DISTMM_DEVICE void tma_wait_read() {
  model::bulk_wait(Pending, true);
}
DISTMM_DEVICE void tma_wait_written() { model::bulk_wait(0, false); }

DISTMM_DEVICE void fence_proxy_async_shared() { model::fence_proxy_async(model::Space::shared); }
DISTMM_DEVICE void fence_proxy_async_global() { model::fence_proxy_async(model::Space::global); }

}  // namespace distmm::ptx
