// Prints what CUTLASS makes of tcgen05's descriptors and layouts, a line a fact: its name, a colon,
// and numbers. Includes nothing of distmm's.
#include <cstdint>
#include <cstdio>

// Lets a host pointer stand for an address in shared memory.
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
#define __cvta_generic_to_shared reinterpret_cast<uintptr_t>

#include <cute/tensor.hpp>

using namespace cute;
using UMMA::Major;

namespace {

// For each instruction of one step, 128 bytes of K, whose operand starts at address zero.
template <class T, int Lines, Major major>
void print_operand(const char* type) {
  using Shape = cute::Shape<Int<Lines>, Int<128 / sizeof(T)>>;
  const auto layout = [] {
    if constexpr (major == Major::K) {
      return tile_to_shape(UMMA::Layout_K_SW128_Atom<T>{}, Shape{});
    } else {
      return tile_to_shape(UMMA::Layout_MN_SW128_Atom<T>{}, Shape{}, Step<_2, _1>{});
    }
  }();
  const auto step = make_tensor(make_smem_ptr(static_cast<T*>(nullptr)), layout);
  std::printf("operand %s %d %d:", type, Lines, int(major));
  for (int i = 0; i < 4; ++i) {
    const auto slice =
        local_tile(step, cute::Shape<Int<Lines>, Int<32 / sizeof(T)>>{}, make_coord(0, i));
    std::printf(" %lu", uint64_t(UMMA::make_umma_desc<major>(slice)));
  }
  std::printf("\n");
}

template <class T, Major a, Major b, int M, int... N>
void print_instructions(const char* type) {
  (std::printf("instruction %s %d %d %d %d: %u\n", type, M, N, int(a), int(b),
               UMMA::make_instr_desc<T, T, float, M, N, a, b>().desc_),
   ...);
}

template <class T, Major a, Major b>
void print_majors(const char* type) {
  print_instructions<T, a, b, 64, 64, 128, 256>(type);
  print_instructions<T, a, b, 128, 64, 128, 256>(type);
  print_instructions<T, a, b, 256, 64, 128, 256>(type);
  if constexpr (a == b) {
    print_operand<T, 64, a>(type);
    print_operand<T, 128, a>(type);
  }
}

template <class T>
void print_all_majors(const char* type) {
  print_majors<T, Major::K, Major::K>(type);
  print_majors<T, Major::K, Major::MN>(type);
  print_majors<T, Major::MN, Major::K>(type);
  print_majors<T, Major::MN, Major::MN>(type);
}

// The address in tensor memory of each of one block's sums, row by row, for 64 columns.
template <int Blocks, int Rows>
void print_accumulator() {
  using Fragment = UMMA::tmem_frg<float, uint32_t, Blocks, UMMA::TmemAllocMode::Interleaved>;
  const auto layout = Fragment::make(Shape<Shape<Int<Rows>, _64>, _1, _1>{}).layout();
  std::printf("accumulator %d %d:", Blocks, Rows);
  for (int i = 0; i < Rows * 64; ++i)
    std::printf(" %d", int(layout(make_coord(i / 64, i % 64), 0, 0)));
  std::printf("\n");
}

// The address, from the instruction's own, that each register of each thread is loaded from.
void print_load() {
  using Traits = Copy_Traits<SM100_TMEM_LOAD_16dp256b2x>;
  std::printf("load:");
  for (int i = 0; i < 32 * 8; ++i) {
    std::printf(" %d", int(Traits::ValID{}(Traits::DstLayout{}(i / 8, i % 8 * 32))) / 32);
  }
  std::printf("\n");
}

}  // namespace

int main() {
  print_all_majors<bfloat16_t>("bf16");
  print_all_majors<half_t>("fp16");
  print_majors<float_e4m3_t, Major::K, Major::K>("e4m3");
  print_accumulator<1, 64>();
  print_accumulator<1, 128>();
  print_accumulator<2, 64>();
  print_accumulator<2, 128>();
  print_load();
}
