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

// clang-format off
#define DISTMM_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DISTMM_NAMES_48 DISTMM_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define DISTMM_NAMES_64 DISTMM_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define DISTMM_NAMES_96 DISTMM_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define DISTMM_NAMES_128 DISTMM_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define DISTMM_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define DISTMM_D16(i) DISTMM_D4(i), DISTMM_D4(i + 4), DISTMM_D4(i + 8), DISTMM_D4(i + 12)
#define DISTMM_D32(i) DISTMM_D16(i), DISTMM_D16(i + 16)
#define DISTMM_D48(i) DISTMM_D32(i), DISTMM_D16(i + 32)
#define DISTMM_D64(i) DISTMM_D32(i), DISTMM_D32(i + 32)
#define DISTMM_D96(i) DISTMM_D64(i), DISTMM_D32(i + 64)
#define DISTMM_D128(i) DISTMM_D64(i), DISTMM_D64(i + 64)
#define DISTMM_WGMMA(shape, types, count, A, B, ADD, TA, TB)                               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADD ", 0;"                                \
               " wgmma.mma_async.sync.aligned." shape ".f32." types                        \
               " {" DISTMM_NAMES_##count "}, " A ", " B ", p, 1, 1, " TA ", " TB "; }"     \
               : DISTMM_D##count(0)                                                        \
               : "l"(a), "l"(b), "r"(int{add}), "n"(int{TransposeA}), "n"(int{TransposeB}))
#define DISTMM_WGMMA_ANY_N(types)                                                          \
  if constexpr (Count == 32) {                                                             \
    DISTMM_WGMMA("m64n64k16", types, 32, "%32", "%33", "%34", "%35", "%36");               \
  } else if constexpr (Count == 64) {                                                      \
    DISTMM_WGMMA("m64n128k16", types, 64, "%64", "%65", "%66", "%67", "%68");              \
  } else if constexpr (Count == 96) {                                                      \
    DISTMM_WGMMA("m64n192k16", types, 96, "%96", "%97", "%98", "%99", "%100");             \
  } else {                                                                                 \
    DISTMM_WGMMA("m64n256k16", types, 128, "%128", "%129", "%130", "%131", "%132");        \
  }
#define DISTMM_WGMMA_E4M3(shape, count, A, B, ADD)                                         \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADD ", 0;"                                \
               " wgmma.mma_async.sync.aligned." shape ".f32.e4m3.e4m3"                     \
               " {" DISTMM_NAMES_##count "}, " A ", " B ", p, 1, 1; }"                     \
               : DISTMM_D##count(0)                                                        \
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
    static_assert(Count == 32 || Count == 64 || Count == 96 || Count == 128);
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
