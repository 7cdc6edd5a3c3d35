#pragma once

#include "ptx/base.cuh"

namespace distmm::ptx {

DISTMM_DEVICE float widen(bf16 x) { return __builtin_bit_cast(float, u32{x.bits} << 16); }
DISTMM_DEVICE float widen(fp16 x) { return __builtin_bit_cast(_Float16, x.bits); }
[[gnu::noinline]] inline float widen(e4m3 x) {
  const int exponent = x.bits >> 3 & 15, mantissa = x.bits & 7;
  const float size = exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
  return size > 448 ? __builtin_nanf("") : x.bits >> 7 ? -size : size;
}
DISTMM_DEVICE float widen(float x) { return x; }
DISTMM_DEVICE double widen(double x) { return x; }

template <class To, class From>
DISTMM_DEVICE To round_to(From x) {
  if constexpr (is_same<To, fp16>) {
    return {__builtin_bit_cast(u16, _Float16(float{x}))};
  } else if constexpr (is_same<To, bf16>) {
    const u32 bits = __builtin_bit_cast(u32, float{x});
    const u32 upper = bits >> 16, lower = bits & 0xffff;
    return {u16(x != x ? 0x7fff : upper + (lower + upper % 2 > 0x8000))};
  } else if constexpr (is_same<To, e4m3>) {
    if (x != x) return {0x7f};
    const float size = fminf(fabsf(x), 448);
    const int exponent = greater(int(__float_as_uint(size) >> 23) - 127, -6);
    const int steps = rintf(ldexpf(size, 3 - exponent));  // a carry goes into the exponent
    return {u8(__float_as_uint(x) >> 31 << 7 | ((exponent + 6) * 8 + steps))};
  } else {
    return static_cast<To>(x);
  }
}

// Not inlined, since an epilogue holds dozens.
template <class To, class From, int N>
[[gnu::noinline]] Vector<To, N> round_vector(Vector<From, N> x) {
  Vector<To, N> narrow;
  for (int i = 0; i < N; ++i) narrow[i] = round_to<To>(x[i]);
  return narrow;
}

template <class To, class From, int Words>
DISTMM_DEVICE auto widen_vector(const Vector<u32, Words>& words) {
  const auto narrow = bit_cast<Vector<From, Words * 4 / sizeof(From)>>(words);
  Vector<To, Words * 4 / sizeof(From)> wide;
  for (int i = 0; i < wide.size; ++i) wide[i] = widen(narrow[i]);
  return wide;
}

constexpr bool kAddsPairs = __CUDA_ARCH__ >= 900;

template <class T>
[[gnu::noinline]] u32 add_pairs(u32 a, u32 b) {
  const auto x = widen_vector<float, T>(Vector<u32, 2>{a, b});
  return bit_cast<u32>(Vector<T, 2>{round_to<T>(x[0] + x[2]), round_to<T>(x[1] + x[3])});
}

DISTMM_DEVICE float reciprocal_sqrt(float x) { return 1 / __builtin_sqrtf(x); }
DISTMM_DEVICE double reciprocal_sqrt(double x) { return 1 / __builtin_sqrt(x); }

DISTMM_DEVICE float quiet_nan() { return __builtin_nanf(""); }

}  // namespace distmm::ptx
