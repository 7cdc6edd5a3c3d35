// CUDA's built-in maths, for users' writers. The host's library stands in, so a result's last bits
// may differ from a GPU's, and the fast functions are as exact as the others.
#pragma once

// Each as `namef` for floats, and as `name` for floats and for doubles.
#define MODEL_UNARY(name)          \
  extern "C" float name##f(float); \
  extern "C" double name(double);  \
  inline float name(float x) { return name##f(x); }
#define MODEL_BINARY(name)                \
  extern "C" float name##f(float, float); \
  extern "C" double name(double, double); \
  inline float name(float x, float y) { return name##f(x, y); }

// clang-format off
MODEL_UNARY(exp) MODEL_UNARY(exp2) MODEL_UNARY(exp10) MODEL_UNARY(expm1)
MODEL_UNARY(log) MODEL_UNARY(log2) MODEL_UNARY(log10) MODEL_UNARY(log1p)
MODEL_UNARY(sin) MODEL_UNARY(cos) MODEL_UNARY(tan)
MODEL_UNARY(asin) MODEL_UNARY(acos) MODEL_UNARY(atan)
MODEL_UNARY(sinh) MODEL_UNARY(cosh) MODEL_UNARY(tanh)
MODEL_UNARY(erf) MODEL_UNARY(erfc) MODEL_UNARY(sqrt) MODEL_UNARY(cbrt) MODEL_UNARY(fabs)
MODEL_UNARY(floor) MODEL_UNARY(ceil) MODEL_UNARY(trunc) MODEL_UNARY(round)
MODEL_UNARY(rint) MODEL_UNARY(nearbyint)
MODEL_BINARY(fmax) MODEL_BINARY(fmin) MODEL_BINARY(fmod) MODEL_BINARY(pow)
MODEL_BINARY(copysign) MODEL_BINARY(atan2) MODEL_BINARY(hypot)
#undef MODEL_UNARY
#undef MODEL_BINARY

extern "C" float fmaf(float, float, float);
// clang-format on
extern "C" float ldexpf(float, int);
extern "C" float frexpf(float, int*);

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float normcdff(float x) { return erfcf(-x * 0.70710678f) / 2; }
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

// As fmin and fmax, they pass over a NaN.
template <class A, class B>
auto min(A a, B b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
auto max(A a, B b) {
  return a < b || a != a ? b : a;
}
template <class T>
T abs(T x) {
  return x <= 0 ? 0 - x : x;
}

inline float __expf(float x) { return expf(x); }
inline float __exp10f(float x) { return exp10f(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __log10f(float x) { return log10f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __tanf(float x) { return tanf(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

inline int __float2int_rn(float x) {
  return x != x ? 0 : int(fmin(fmax(rint(double{x}), -0x1p31), 0x1p31 - 1));
}
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
