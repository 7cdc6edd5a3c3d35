// The activation functions, in fp32. A NaN stays one.
#pragma once

#include "ptx/math.cuh"

namespace distmm {

struct Identity {
  static constexpr int parts = 1;  // columns of the product for each of the result
  DISTMM_DEVICE static float of(float x) { return x; }
};

struct Relu : Identity {
  DISTMM_DEVICE static float of(float x) { return x < 0 ? 0 : x; }
};

// x / (1 + 2^y). Unlike the GPU's tanh, this stays accurate where the result is small.
DISTMM_DEVICE float times_sigmoid(float x, float y) {
  return x * ptx::reciprocal(1 + ptx::exp2(y));
}

constexpr float kLog2E = 1.4426950408889634f;

struct Silu : Identity {
  DISTMM_DEVICE static float of(float x) { return times_sigmoid(x, -kLog2E * x); }
};

struct Gelu : Identity {
  DISTMM_DEVICE static float of(float x) {
    return 0.5f * x * (1 + ptx::erf(0.7071067811865476f * x));
  }
};

// (1 + tanh u) / 2 is the sigmoid of 2u.
struct GeluTanh : Identity {
  DISTMM_DEVICE static float of(float x) {
    constexpr float linear = -2 * 0.7978845608028654f * kLog2E, cubic = 0.044715f * linear;
    return times_sigmoid(x, x * (linear + cubic * x * x));
  }
};

// `of` the first half of a tile, times the second half. See gemm/gated_loader.cuh.
template <class Activation>
struct Gated : Activation {
  static constexpr int parts = 2;
};

}  // namespace distmm
