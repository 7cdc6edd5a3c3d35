#pragma once

#include "ptx/base.cuh"

namespace distmm::ptx {

DISTMM_DEVICE void wgmma_fence() { model::wgmma_fence(); }
DISTMM_DEVICE void wgmma_commit() { model::wgmma_commit(); }
template <int Pending>
DISTMM_DEVICE void wgmma_wait() {
  model::wgmma_wait(Pending);
}

// Speaks only to the compiler.
template <int N>
DISTMM_DEVICE void pin_registers(float (&)[N]) {}

template <class Element, bool TransposeA, bool TransposeB, int Count>
DISTMM_DEVICE void wgmma(float (&d)[Count], u64 a, u64 b, bool add) {
  static_assert(sizeof(Element) == 2 || !(TransposeA || TransposeB));
  constexpr auto format = is_same<Element, e4m3>   ? model::Format::e4m3
                          : is_same<Element, bf16> ? model::Format::bf16
                                                   : model::Format::fp16;
  model::wgmma(d, {a, b, 2 * Count, format, TransposeA, TransposeB, add});
}

// The simulator has no registers.
template <int Registers>
DISTMM_DEVICE void take_registers() {}
template <int Registers>
DISTMM_DEVICE void give_registers() {}

DISTMM_DEVICE void store_matrices(void* row, const Vector<u32, 4>& words) {
  const u32 own = shared_address(row), lane = lane_index();
  if (own % 16) trap();
  for (int i = 0; i < 4; ++i) {
    const int apart = model::shuffle(~0u, own, 8 * i + lane / 4) - own;
    reinterpret_cast<u32*>(static_cast<u8*>(row) + apart)[lane % 4] = words[i];
  }
}

DISTMM_DEVICE void store_matrices_transposed(void* column, const Vector<u32, 4>& words) {
  const u32 own = shared_address(column), lane = lane_index();
  if (own % 16) trap();
  for (int i = 0; i < 8; ++i) {
    const int apart = model::shuffle(~0u, own, i / 2 * 8 + lane % 4 * 2 + i % 2) - own;
    reinterpret_cast<u16*>(static_cast<u8*>(column) + apart)[lane / 4] = words[i / 2] >> i % 2 * 16;
  }
}

}  // namespace distmm::ptx
