// The kernel parameter that describes the product.
#pragma once

#include "gemm/roll_call.cuh"
#include "gemm/tile.cuh"
#include "gemm/trim.cuh"

namespace distmm {

struct Problem {
  Shape shape;  // no side is zero
  float alpha;
  int streams_weights;  // no later wave of tiles reads the same weights
  int early_k;          // how much of K a block's first weights are prefetched for
  Trim trim;            // only for trimmed tiles
  // For a writer that has no roll call of its own. If null, each block has a fixed share of tiles.
  Queues* queues;
};

}  // namespace distmm
