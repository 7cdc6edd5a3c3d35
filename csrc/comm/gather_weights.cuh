// Several weights in one launch. The scheduler sees one b, in which they lie side by side, each
// from the edge of a tile.
#pragma once

#include "ptx/base.cuh"

namespace distmm {

constexpr int kMostWeights = 8;

struct WeightList {
  int starts[kMostWeights];  // the largest int, for those that don't exist

  struct Place {
    int weight, col;
  };

  // Where a column of that one b lies.
  DISTMM_DEVICE Place find(int col) const {
    Place place{0, col};
    DISTMM_UNROLL
    for (int i = 1; i < kMostWeights; ++i) {
      if (starts[i] <= col) place = {i, col - starts[i]};
    }
    return place;
  }
};

}  // namespace distmm
