#pragma once

#include "ptx/base.cuh"

namespace distmm::ptx {

DISTMM_DEVICE float exp2(float x) { return __builtin_exp2f(x); }
DISTMM_DEVICE float reciprocal(float x) { return 1 / x; }
DISTMM_DEVICE float erf(float x) { return __builtin_erff(x); }

}  // namespace distmm::ptx
