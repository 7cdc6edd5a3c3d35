// Conversions between the element types, which round to nearest with ties to even, a sum and a
// root.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

DISTMM_DEVICE float widen(bf16 x) { return __uint_as_float(u32{x.bits} << 16); }
DISTMM_DEVICE float widen(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DISTMM_DEVICE float widen(float x) { return x; }
DISTMM_DEVICE double widen(double x) { return x; }

template <class To, class From>
DISTMM_DEVICE To round_to(From x) {
  if constexpr (is_same<To, fp16>) {
    fp16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
  } else if constexpr (is_same<To, bf16>) {
    bf16 narrow;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
#else
    const u32 bits = __float_as_uint(x);
    narrow.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return narrow;
  } else {
    return static_cast<To>(x);
  }
}

// Rounds a vector, two values an instruction where the GPU can. e4m3 needs sm_89 or later. It has
// no infinity, so whatever lies beyond 448 becomes that.
template <class To, class From, int N>
DISTMM_DEVICE Vector<To, N> round_vector(const Vector<From, N>& x) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<To, e4m3>) {
    Vector<u16, N / 2> pairs;
    DISTMM_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pairs[i])
          : "f"(x[2 * i + 1]), "f"(x[2 * i]));
    }
    return bit_cast<Vector<To, N>>(pairs);
  } else if constexpr (sizeof(To) == 2 && N % 2 == 0) {
    Vector<u32, N / 2> pairs;
    DISTMM_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      if constexpr (is_same<To, bf16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(x[2 * i + 1]), "f"(x[2 * i]));
      } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(x[2 * i + 1]), "f"(x[2 * i]));
      }
    }
    return bit_cast<Vector<To, N>>(pairs);
  } else
#endif
  {
    Vector<To, N> narrow;
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) narrow[i] = round_to<To>(x[i]);
    return narrow;
  }
}

// The values packed in some words, widened. Working on whole words keeps them in registers.
template <class To, class From, int Words>
DISTMM_DEVICE auto widen_vector(const Vector<u32, Words>& words) {
  Vector<To, Words * 4 / sizeof(From)> wide;
  DISTMM_UNROLL
  for (int i = 0; i < wide.size; ++i) {
    if constexpr (is_same<From, bf16>) {
      wide[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else if constexpr (is_same<From, fp16>) {
      wide[i] = widen(fp16{static_cast<u16>(words[i / 2] >> (i % 2 * 16))});
    } else if constexpr (is_same<From, e4m3>) {
      u32 pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(words[i / 4] >> (i / 2 % 2 * 16))));
      wide[i] = widen(fp16{static_cast<u16>(pair >> (i % 2 * 16))});
    } else if constexpr (is_same<From, float>) {
      wide[i] = __uint_as_float(words[i]);
    } else {
      wide[i] = __hiloint2double(words[2 * i + 1], words[2 * i]);
    }
  }
  return wide;
}

#if __CUDA_ARCH__ >= 900
constexpr bool kAddsPairs = true;
#else
constexpr bool kAddsPairs = false;
#endif

// Adds two pairs of 16-bit values, if kAddsPairs.
template <class T>
DISTMM_DEVICE u32 add_pairs(u32 a, u32 b) {
  if constexpr (is_same<T, bf16>) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

DISTMM_DEVICE float reciprocal_sqrt(float x) { return rsqrtf(x); }
DISTMM_DEVICE double reciprocal_sqrt(double x) { return rsqrt(x); }

DISTMM_DEVICE float quiet_nan() { return __uint_as_float(0x7fc00000); }

}  // namespace distmm::ptx
