// Starts a block's first weights on their way to L2 while the launch before is ending, when memory
// would else be idle.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/scheduler.cuh"

namespace distmm {

// On one lane, for the walk's stages that start before `end` of K. Each has `KBlocks`
// k-blocks of `Lines` lines of the weights.
template <class Element, int Lines, int KBlocks, class Weights, LoadWalk Walk>
DISTMM_DEVICE void prefetch_weights(const Weights& from, const Walk& walk, int end) {
  constexpr int stage_k = KBlocks * kKBlockElements<Element>;
  DISTMM_NO_UNROLL
  for (int first = walk.split() * stage_k; first < end; first += walk.splits() * stage_k) {
    DISTMM_UNROLL
    for (int i = 0; i < KBlocks; ++i) {
      from.template prefetch<Lines / kPanelSide>(first + i * kKBlockElements<Element>);
    }
  }
}

}  // namespace distmm
