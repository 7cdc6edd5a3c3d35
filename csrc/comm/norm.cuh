// What a reduction's norm takes. Strides are in elements.
#pragma once

#include "gemm/tile.cuh"

namespace distmm {

struct Norm {
  const void* residual;  // or null
  i64 residual_strides[2];
  void* normed;
  i64 normed_strides[2];
  float* scales;  // if `normed` is quantised; contiguous in each row
  i64 scale_strides[2];
  const void* weight;
  const void* bias;  // or null
  double eps;
  int centred;       // LayerNorm, not RMSNorm
  int wide_weights;  // `weight` and `bias` have the sum's type, not the result's
  int team;          // the threads that take a row together
};

template <class T>
DISTMM_DEVICE T* row_of(T* data, const i64 (&strides)[2], Coord at) {
  return data + at.batch * strides[0] + at.row * strides[1];
}

}  // namespace distmm
