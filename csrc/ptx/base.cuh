// Scalar types, and a thread's place in the grid. The kernels include no toolkit or standard
// header, so NVRTC alone can build them.
#pragma once

#define DISTMM_DEVICE __device__ __forceinline__
#define DISTMM_UNROLL _Pragma("unroll")
#define DISTMM_NO_UNROLL _Pragma("unroll 1")

namespace distmm {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 {
  u16 bits;
};
struct fp16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e8m0 {
  u8 bits;
};

constexpr int kWarpSize = 32;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

// N values that move as one access, or as several of 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  static constexpr int size = N;
  T values[N];
  DISTMM_DEVICE T& operator[](int i) { return values[i]; }
  DISTMM_DEVICE const T& operator[](int i) const { return values[i]; }
};

// The unit in which data moves between ranks.
using Bytes16 = Vector<u32, 4>;

template <class To, class From>
DISTMM_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
DISTMM_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
DISTMM_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
DISTMM_DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

namespace ptx {

DISTMM_DEVICE int thread_index() { return threadIdx.x; }
DISTMM_DEVICE int block_threads() { return blockDim.x; }
DISTMM_DEVICE int block_index() { return blockIdx.x; }
DISTMM_DEVICE int grid_blocks() { return gridDim.x; }
DISTMM_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// The block's dynamic shared memory, aligned for the 128-byte swizzle.
template <class T>
DISTMM_DEVICE T& dynamic_shared() {
  extern __shared__ __align__(1024) u8 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

DISTMM_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

DISTMM_DEVICE void trap() { asm volatile("trap;"); }

}  // namespace ptx
}  // namespace distmm
