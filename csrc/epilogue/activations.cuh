// The activation functions and their derivatives, in fp32. A NaN stays one.
#pragma once

#include "ptx/math.cuh"

namespace distmm {

struct Identity {
  static constexpr int parts = 1;  // columns of the product for each of the result
  DISTMM_DEVICE static float of(float x) { return x; }
};

struct Relu : Identity {
  DISTMM_DEVICE static float of(float x) { return x < 0 ? 0 : x; }
  DISTMM_DEVICE static float slope(float x) { return x <= 0 ? 0 : 1; }
};

// x / (1 + 2^y). Unlike the GPU's tanh, this stays accurate where the result is small.
DISTMM_DEVICE float times_sigmoid(float x, float y) {
  return x * ptx::reciprocal(1 + ptx::exp2(y));
}

constexpr float kLog2E = 1.4426950408889634f;

struct Silu : Identity {
  DISTMM_DEVICE static float of(float x) { return times_sigmoid(x, -kLog2E * x); }
  DISTMM_DEVICE static float slope(float x) {
    const float sigmoid = times_sigmoid(1, -kLog2E * x);
    return sigmoid * (1 + x * (1 - sigmoid));
  }
};

struct Gelu : Identity {
  DISTMM_DEVICE static float of(float x) {
    return 0.5f * x * (1 + ptx::erf(0.7071067811865476f * x));
  }
  DISTMM_DEVICE static float slope(float x) {
    const float density = 0.3989422804014327f * ptx::exp2(-0.5f * kLog2E * x * x);
    return 0.5f * (1 + ptx::erf(0.7071067811865476f * x)) + x * density;
  }
};

// (1 + tanh u) / 2 is the sigmoid of 2u.
struct GeluTanh : Identity {
  static constexpr float linear = -2 * 0.7978845608028654f * kLog2E, cubic = 0.044715f * linear;

  DISTMM_DEVICE static float of(float x) { return times_sigmoid(x, x * (linear + cubic * x * x)); }
  DISTMM_DEVICE static float slope(float x) {
    const float sigmoid = times_sigmoid(1, x * (linear + cubic * x * x));
    return sigmoid * (1 - x * (1 - sigmoid) * (linear + 3 * cubic * x * x) * (1 / kLog2E));
  }
};

// `of` the first half of a tile, times the second half. See gemm/gated_loader.cuh.
template <class Activation>
struct Gated : Activation {
  static constexpr int parts = 2;
};

}  // namespace distmm
