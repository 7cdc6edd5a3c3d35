// Hopper's warpgroup matrix multiply. sm_90a only.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

// Orders earlier register accesses before the wgmma operations that follow.
DISTMM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DISTMM_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DISTMM_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across a wgmma_wait.
template <int N>
DISTMM_DEVICE void pin_registers(float (&d)[N]) {
  DISTMM_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// On a whole warp: stores four 8 x 8 matrices of 16-bit elements to shared memory. Lane l has word
// l % 4 of row l / 4 of each, and gives the address of row l % 8 of matrix l / 8.
DISTMM_DEVICE void store_matrices(void* row, const Vector<u32, 4>& words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// Likewise, but each address takes a column of its matrix.
DISTMM_DEVICE void store_matrices_transposed(void* column, const Vector<u32, 4>& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(column)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// clang-format off
#define DISTMM_D(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define DISTMM_D4 DISTMM_D(0)
#define DISTMM_D8 DISTMM_D4, DISTMM_D(4)
#define DISTMM_D12 DISTMM_D8, DISTMM_D(8)
#define DISTMM_D16 DISTMM_D12, DISTMM_D(12)
#define DISTMM_D20 DISTMM_D16, DISTMM_D(16)
#define DISTMM_D24 DISTMM_D20, DISTMM_D(20)
#define DISTMM_D28 DISTMM_D24, DISTMM_D(24)
#define DISTMM_D32 DISTMM_D28, DISTMM_D(28)
#define DISTMM_D36 DISTMM_D32, DISTMM_D(32)
#define DISTMM_D40 DISTMM_D36, DISTMM_D(36)
#define DISTMM_D44 DISTMM_D40, DISTMM_D(40)
#define DISTMM_D48 DISTMM_D44, DISTMM_D(44)
#define DISTMM_D52 DISTMM_D48, DISTMM_D(48)
#define DISTMM_D56 DISTMM_D52, DISTMM_D(52)
#define DISTMM_D60 DISTMM_D56, DISTMM_D(56)
#define DISTMM_D64 DISTMM_D60, DISTMM_D(60)
#define DISTMM_D68 DISTMM_D64, DISTMM_D(64)
#define DISTMM_D72 DISTMM_D68, DISTMM_D(68)
#define DISTMM_D76 DISTMM_D72, DISTMM_D(72)
#define DISTMM_D80 DISTMM_D76, DISTMM_D(76)
#define DISTMM_D84 DISTMM_D80, DISTMM_D(80)
#define DISTMM_D88 DISTMM_D84, DISTMM_D(84)
#define DISTMM_D92 DISTMM_D88, DISTMM_D(88)
#define DISTMM_D96 DISTMM_D92, DISTMM_D(92)
#define DISTMM_D100 DISTMM_D96, DISTMM_D(96)
#define DISTMM_D104 DISTMM_D100, DISTMM_D(100)
#define DISTMM_D108 DISTMM_D104, DISTMM_D(104)
#define DISTMM_D112 DISTMM_D108, DISTMM_D(108)
#define DISTMM_D116 DISTMM_D112, DISTMM_D(112)
#define DISTMM_D120 DISTMM_D116, DISTMM_D(116)
#define DISTMM_D124 DISTMM_D120, DISTMM_D(120)
#define DISTMM_D128 DISTMM_D124, DISTMM_D(124)
#define DISTMM_NAMES_4 "%0, %1, %2, %3"
#define DISTMM_NAMES_8 DISTMM_NAMES_4 ", %4, %5, %6, %7"
#define DISTMM_NAMES_12 DISTMM_NAMES_8 ", %8, %9, %10, %11"
#define DISTMM_NAMES_16 DISTMM_NAMES_12 ", %12, %13, %14, %15"
#define DISTMM_NAMES_20 DISTMM_NAMES_16 ", %16, %17, %18, %19"
#define DISTMM_NAMES_24 DISTMM_NAMES_20 ", %20, %21, %22, %23"
#define DISTMM_NAMES_28 DISTMM_NAMES_24 ", %24, %25, %26, %27"
#define DISTMM_NAMES_32 DISTMM_NAMES_28 ", %28, %29, %30, %31"
#define DISTMM_NAMES_36 DISTMM_NAMES_32 ", %32, %33, %34, %35"
#define DISTMM_NAMES_40 DISTMM_NAMES_36 ", %36, %37, %38, %39"
#define DISTMM_NAMES_44 DISTMM_NAMES_40 ", %40, %41, %42, %43"
#define DISTMM_NAMES_48 DISTMM_NAMES_44 ", %44, %45, %46, %47"
#define DISTMM_NAMES_52 DISTMM_NAMES_48 ", %48, %49, %50, %51"
#define DISTMM_NAMES_56 DISTMM_NAMES_52 ", %52, %53, %54, %55"
#define DISTMM_NAMES_60 DISTMM_NAMES_56 ", %56, %57, %58, %59"
#define DISTMM_NAMES_64 DISTMM_NAMES_60 ", %60, %61, %62, %63"
#define DISTMM_NAMES_68 DISTMM_NAMES_64 ", %64, %65, %66, %67"
#define DISTMM_NAMES_72 DISTMM_NAMES_68 ", %68, %69, %70, %71"
#define DISTMM_NAMES_76 DISTMM_NAMES_72 ", %72, %73, %74, %75"
#define DISTMM_NAMES_80 DISTMM_NAMES_76 ", %76, %77, %78, %79"
#define DISTMM_NAMES_84 DISTMM_NAMES_80 ", %80, %81, %82, %83"
#define DISTMM_NAMES_88 DISTMM_NAMES_84 ", %84, %85, %86, %87"
#define DISTMM_NAMES_92 DISTMM_NAMES_88 ", %88, %89, %90, %91"
#define DISTMM_NAMES_96 DISTMM_NAMES_92 ", %92, %93, %94, %95"
#define DISTMM_NAMES_100 DISTMM_NAMES_96 ", %96, %97, %98, %99"
#define DISTMM_NAMES_104 DISTMM_NAMES_100 ", %100, %101, %102, %103"
#define DISTMM_NAMES_108 DISTMM_NAMES_104 ", %104, %105, %106, %107"
#define DISTMM_NAMES_112 DISTMM_NAMES_108 ", %108, %109, %110, %111"
#define DISTMM_NAMES_116 DISTMM_NAMES_112 ", %112, %113, %114, %115"
#define DISTMM_NAMES_120 DISTMM_NAMES_116 ", %116, %117, %118, %119"
#define DISTMM_NAMES_124 DISTMM_NAMES_120 ", %120, %121, %122, %123"
#define DISTMM_NAMES_128 DISTMM_NAMES_124 ", %124, %125, %126, %127"
// The numbers from `count` on are those of the operands that follow the sums.
#define DISTMM_WGMMA(types, n, count, B, ADD, TA, TB)                                      \
  if constexpr (Count == count) {                                                          \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                            \
                 " wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types                  \
                 " {" DISTMM_NAMES_##count "}, %" #count ", %" #B ", p, 1, 1,"             \
                 " %" #TA ", %" #TB "; }"                                                  \
                 : DISTMM_D##count                                                         \
                 : "l"(a), "l"(b), "r"(int{add}), "n"(int{TransposeA}), "n"(int{TransposeB})); \
  }
#define DISTMM_WGMMA_ANY_N(types) \
  DISTMM_WGMMA(types, 8, 4, 5, 6, 7, 8) \
  DISTMM_WGMMA(types, 16, 8, 9, 10, 11, 12) \
  DISTMM_WGMMA(types, 24, 12, 13, 14, 15, 16) \
  DISTMM_WGMMA(types, 32, 16, 17, 18, 19, 20) \
  DISTMM_WGMMA(types, 40, 20, 21, 22, 23, 24) \
  DISTMM_WGMMA(types, 48, 24, 25, 26, 27, 28) \
  DISTMM_WGMMA(types, 56, 28, 29, 30, 31, 32) \
  DISTMM_WGMMA(types, 64, 32, 33, 34, 35, 36) \
  DISTMM_WGMMA(types, 72, 36, 37, 38, 39, 40) \
  DISTMM_WGMMA(types, 80, 40, 41, 42, 43, 44) \
  DISTMM_WGMMA(types, 88, 44, 45, 46, 47, 48) \
  DISTMM_WGMMA(types, 96, 48, 49, 50, 51, 52) \
  DISTMM_WGMMA(types, 104, 52, 53, 54, 55, 56) \
  DISTMM_WGMMA(types, 112, 56, 57, 58, 59, 60) \
  DISTMM_WGMMA(types, 120, 60, 61, 62, 63, 64) \
  DISTMM_WGMMA(types, 128, 64, 65, 66, 67, 68) \
  DISTMM_WGMMA(types, 136, 68, 69, 70, 71, 72) \
  DISTMM_WGMMA(types, 144, 72, 73, 74, 75, 76) \
  DISTMM_WGMMA(types, 152, 76, 77, 78, 79, 80) \
  DISTMM_WGMMA(types, 160, 80, 81, 82, 83, 84) \
  DISTMM_WGMMA(types, 168, 84, 85, 86, 87, 88) \
  DISTMM_WGMMA(types, 176, 88, 89, 90, 91, 92) \
  DISTMM_WGMMA(types, 184, 92, 93, 94, 95, 96) \
  DISTMM_WGMMA(types, 192, 96, 97, 98, 99, 100) \
  DISTMM_WGMMA(types, 200, 100, 101, 102, 103, 104) \
  DISTMM_WGMMA(types, 208, 104, 105, 106, 107, 108) \
  DISTMM_WGMMA(types, 216, 108, 109, 110, 111, 112) \
  DISTMM_WGMMA(types, 224, 112, 113, 114, 115, 116) \
  DISTMM_WGMMA(types, 232, 116, 117, 118, 119, 120) \
  DISTMM_WGMMA(types, 240, 120, 121, 122, 123, 124) \
  DISTMM_WGMMA(types, 248, 124, 125, 126, 127, 128) \
  DISTMM_WGMMA(types, 256, 128, 129, 130, 131, 132)
#define DISTMM_WGMMA_E4M3(shape, count, A, B, ADD)                                         \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADD ", 0;"                                \
               " wgmma.mma_async.sync.aligned." shape ".f32.e4m3.e4m3"                     \
               " {" DISTMM_NAMES_##count "}, " A ", " B ", p, 1, 1; }"                     \
               : DISTMM_D##count                                                           \
               : "l"(a), "l"(b), "r"(int{add}))
// clang-format on

// d = a * b (+ d if `add`), for 64 rows, 2 * Count columns and 32 bytes of K. `a` and `b` are
// shared-memory descriptors. An operand is "transposed" when K is not its contiguous dimension.
template <class Element, bool TransposeA, bool TransposeB, int Count>
DISTMM_DEVICE void wgmma(float (&d)[Count], u64 a, u64 b, bool add) {
  if constexpr (is_same<Element, e4m3>) {
    static_assert(!TransposeA && !TransposeB, "wgmma transposes only 16-bit operands");
    if constexpr (Count == 32) {
      DISTMM_WGMMA_E4M3("m64n64k32", 32, "%32", "%33", "%34");
    } else if constexpr (Count == 48) {
      DISTMM_WGMMA_E4M3("m64n96k32", 48, "%48", "%49", "%50");
    } else {
      static_assert(Count == 64);
      DISTMM_WGMMA_E4M3("m64n128k32", 64, "%64", "%65", "%66");
    }
  } else {
    static_assert(Count % 4 == 0 && Count <= 128);
    if constexpr (is_same<Element, bf16>) {
      DISTMM_WGMMA_ANY_N("bf16.bf16")
    } else {
      static_assert(is_same<Element, fp16>);
      DISTMM_WGMMA_ANY_N("f16.f16")
    }
  }
}

// Changes how many registers each thread of this warpgroup has. Taking waits for others to give.
template <int Registers>
DISTMM_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
DISTMM_DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace distmm::ptx
