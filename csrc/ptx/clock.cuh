// Clocks and sleep.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

// Wall time. It also runs while another process has the GPU.
DISTMM_DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// This SM's cycle counter, which wraps.
DISTMM_DEVICE u32 cycles() {
  u32 now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
  return now;
}

DISTMM_DEVICE void sleep(u32 ns) { asm volatile("nanosleep.u32 %0;" ::"r"(ns)); }

}  // namespace distmm::ptx
