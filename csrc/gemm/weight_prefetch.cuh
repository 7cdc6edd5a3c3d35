// Starts a block's first weights on their way to L2 while the launch before is ending, when memory
// would else be idle.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/scheduler.cuh"

namespace distmm {

// On one lane of the load warp. A stage has `KBlocks` k-blocks of `Lines` lines of the weights.
template <class Element, int Lines, int KBlocks, class Weights, LoadWalk Walk>
DISTMM_DEVICE void prefetch_weights(const Weights& from, const Walk& walk) {
  constexpr int stage_k = KBlocks * kKBlockElements<Element>;
  // The loads queue behind it. More than 64 KiB pays only for a narrow tile with a long K.
  constexpr int few = ceil_div(64 * 1024, KBlocks * Lines * kSwizzleBytes);
  const int k = walk.shape().k, stride = walk.splits() * stage_k;
  int left = Lines == kPanelSide && k >= 6 * few * stride ? 2 * few : few;
  DISTMM_NO_UNROLL
  for (int first = walk.split() * stage_k; left > 0 && first < k; first += stride, --left) {
    DISTMM_UNROLL
    for (int i = 0; i < KBlocks; ++i) {
      from.template prefetch<Lines / kPanelSide>(first + i * kKBlockElements<Element>);
    }
  }
}

}  // namespace distmm
