// Elementary functions, each within two units of the last place.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

// These two take one instruction each, and flush subnormal numbers to zero.
DISTMM_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DISTMM_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DISTMM_DEVICE float erf(float x) { return erff(x); }

}  // namespace distmm::ptx
