// Small kernels that show the simulator's own behaviour.
#pragma once

#include "ptx/clock.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace distmm {

struct Probe {
  ptx::TensorMap map;
  u64* words;
  u64 values[15];
};

struct ProbeShared {
  alignas(1024) u8 bytes[32 * 1024];
  ptx::Mbarrier barrier;
};

DISTMM_DEVICE ProbeShared& probe_shared() { return ptx::dynamic_shared<ProbeShared>(); }

// Loads the box at `values[0..2]`, of `values[3]` bytes, and copies shared memory to `words`.
DISTMM_DEVICE void load_box(const Probe& probe) {
  auto& [bytes, barrier] = probe_shared();
  const u64* v = probe.values;
  ptx::mbarrier_init(barrier, 1);
  ptx::mbarrier_arrive_expect(barrier, v[3]);
  ptx::tma_load(bytes, probe.map, barrier, {}, v[0], v[1], v[2]);
  while (!ptx::mbarrier_try_wait(barrier, 0)) {
  }
  for (u64 i = 0; i < v[3] / 8; ++i) probe.words[i] = reinterpret_cast<u64*>(bytes)[i];
}

// Fills shared memory from `words`, multiplies by the descriptors `values[0]` and `values[1]`,
// whose addresses count from there, and returns each thread's registers in `words`.
template <bool Transposed>
DISTMM_DEVICE void multiply(const Probe& probe) {
  u64* const shared = reinterpret_cast<u64*>(probe_shared().bytes);
  for (int i = ptx::thread_index(); i < 4096; i += 128) shared[i] = probe.words[i];
  ptx::fence_proxy_async_shared();
  ptx::block_sync();
  const u32 start = ptx::shared_address(shared) / 16;
  float d[32];
  ptx::wgmma_fence();
  ptx::wgmma<bf16, Transposed, Transposed>(d, probe.values[0] + start, probe.values[1] + start, 0);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  for (int i = 0; i < 32; ++i) {
    reinterpret_cast<float*>(probe.words)[ptx::thread_index() * 32 + i] = d[i];
  }
}

// Block 0 writes word 0, then word 1 as a flag. Block 1 awaits the flag and copies 0 to 2.
DISTMM_DEVICE void pass_message(const Probe& probe) {
  u64* const words = probe.words;
  if (ptx::block_index() == 0) {
    ptx::store_relaxed_sys(words, 7);
    (probe.values[0] ? ptx::store_release_sys : ptx::store_relaxed_sys)(words + 1, 1);
  } else {
    while (ptx::load_acquire_sys(words + 1) == 0) ptx::sleep(10);
    words[2] = ptx::load_relaxed_sys(words);
  }
}

// Records the order in which the threads of the grid get here.
DISTMM_DEVICE void take_turns(const Probe& probe) {
  const int thread = ptx::block_index() * ptx::block_threads() + ptx::thread_index();
  probe.words[1 + ptx::atomic_add_acq_rel_gpu(probe.words, 1)] = thread;
}

}  // namespace distmm
