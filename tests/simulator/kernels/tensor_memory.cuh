// Shows one tcgen05.mma, and what tcgen05.ld makes of its result.
#pragma once

#include "kernels/probes.cuh"
#include "ptx/tcgen05.cuh"

namespace distmm {

// Each block has 4096 `words`, from which it fills shared memory. `values` are the descriptors of a
// and b, whose addresses count from there, the instruction's, and the lane of D. The words return
// the first 64 columns, as [warp][16 lanes][16 columns][thread][register].
template <class Element, int Blocks>
DISTMM_DEVICE void multiply_in_tensor_memory(const Probe& probe) {
  auto& [bytes, barrier] = probe_shared();
  u64* const shared = reinterpret_cast<u64*>(bytes);
  u64* const words = probe.words + 4096 * ptx::block_index();
  const int thread = ptx::thread_index(), warp = thread / kWarpSize;
  const auto sync = [] {
    ptx::tcgen05_fence_before_sync();
    ptx::cluster_sync();
    ptx::tcgen05_fence_after_sync();
  };
  u32& result = *reinterpret_cast<u32*>(bytes);
  sync();
  if (warp == 0) ptx::tcgen05_alloc<Blocks>(result, 64);
  sync();
  const u32 d = result;
  sync();
  if (thread == 0) ptx::mbarrier_init(barrier, 1);
  for (int i = thread; i < 4096; i += 128) shared[i] = words[i];
  ptx::fence_proxy_async_shared();
  sync();
  if (thread == 0 && ptx::block_index() == 0) {
    const u64* const v = probe.values;
    const u32 start = ptx::shared_address(shared) / 16;
    ptx::tcgen05_mma<Element, Blocks>(d + (v[3] << 16), v[0] + start, v[1] + start, v[2], false);
    ptx::tcgen05_commit<Blocks>(barrier);
  }
  while (!ptx::mbarrier_try_wait(barrier, 0)) {
  }
  sync();
  for (int i = 0; i < 8; ++i) {
    float sums[8];
    ptx::tcgen05_load(sums, d + (warp * 32 + i / 4 * 16 << 16) + i % 4 * 16);
    float* const to = reinterpret_cast<float*>(words) + ((warp * 8 + i) * 32 + thread % 32) * 8;
    for (int j = 0; j < 8; ++j) to[j] = sums[j];
  }
  ptx::tcgen05_wait_loads();
  sync();
  if (warp == 0) ptx::tcgen05_dealloc<Blocks>(d, 64);
}

}  // namespace distmm
