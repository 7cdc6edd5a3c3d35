// Sums over K for 8-bit operands. Hopper's tensor cores keep fewer bits of such a sum than fp32
// has, so each k-block starts from zero in registers of its own, and is then added to the total,
// times its block scales if it has any.
// The two loops give the same bits, and differ in what the tensor cores do during those additions.
#pragma once

#include "gemm/pipeline.cuh"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

namespace distmm {

// `Registers` is how many each thread has.
template <class Tile, int Registers>
class Promotion {
  // A wide tile's k-block goes in two parts, side by side.
  static constexpr int kParts = ceil_div(Tile::cols, 128);
  static constexpr int kPartCols = Tile::cols / kParts;
  using Sums = float[Tile::cols / 2];
  using Partial = float[kPartCols / 2];

  static constexpr int kOtherRegisters = 24;
  static constexpr bool kOverlaps = Tile::cols / 2 + kPartCols + kOtherRegisters <= Registers;
  static constexpr bool kTakesTurns = !kOverlaps && kParts == 2 && Tile::rows == 128;

 public:
  // Lives in shared memory.
  DISTMM_DEVICE void init() {
    if constexpr (kTakesTurns) {
      for (ptx::Mbarrier& turn : turns_) ptx::mbarrier_init(turn, 4);
    }
  }

  template <class Reader>
  DISTMM_DEVICE void accumulate(Sums& sums, Reader& reader, int stages) {
    DISTMM_UNROLL
    for (float& sum : sums) sum = 0;
    if constexpr (kOverlaps) {
      overlap(sums, reader, stages);
    } else {
      alternate(sums, reader, stages);
    }
  }

  // In place of any loop over K, for a warpgroup whose sums aren't wanted.
  template <class Element, class Reader>
  DISTMM_DEVICE void sit_out(Sums& sums, Reader& reader, int stages) {
    DISTMM_UNROLL
    for (float& sum : sums) sum = 0;
    DISTMM_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage) {
      reader.wait_filled();
      if constexpr (kTakesTurns && sizeof(Element) == 1) {
        for (int part = 0; part < kParts; ++part) take_turn(reader.warpgroup(), part);
      }
      ptx::warp_sync();  // every lane has seen the stage before it can be filled again
      reader.free(reader.advance());
    }
  }

 private:
  template <class Reader>
  DISTMM_DEVICE static void issue(Partial& partial, typename Reader::Starts from, int k_block,
                                  int part) {
    ptx::wgmma_fence();
    Reader::multiply(partial, from, k_block, part * kPartCols, false);
    ptx::wgmma_commit();
  }

  template <class Factors>
  DISTMM_DEVICE static void add(Sums& sums, Partial& partial, int part, const Factors& factors) {
    ptx::pin_registers(partial);
    DISTMM_UNROLL
    for (int i = 0; i < kPartCols / 2; ++i) {
      const int at = part * kPartCols / 2 + i;
      sums[at] = factors.added(sums[at], partial[i], at);
    }
    ptx::pin_registers(sums);
  }

  // With two partials, the warpgroup adds one while the other is computed.
  template <class Reader>
  DISTMM_DEVICE static void overlap(Sums& sums, Reader& reader, int stages) {
    constexpr int per_stage = Reader::k_blocks * kParts;
    static_assert(per_stage <= 2);
    Partial even, odd;
    const auto begin_stage = [&](Partial& partial) {
      const auto from = reader.starts();
      reader.wait_filled();
      issue<Reader>(partial, from, 0, 0);
      return from;
    };
    // Adds the stage's last partial, behind the next stage's first.
    const auto next_stage = [&](Partial& last, Partial& next) {
      const auto factors = reader.factors(Reader::k_blocks - 1);
      const int stage = reader.advance();
      const auto from = begin_stage(next);
      ptx::wgmma_wait<1>();
      reader.free(stage);
      add(sums, last, kParts - 1, factors);
      if constexpr (per_stage == 2) end_first(sums, reader, from, next, last);
    };
    const auto finish = [&](Partial& last) {
      const auto factors = reader.factors(Reader::k_blocks - 1);
      const int stage = reader.advance();
      ptx::wgmma_wait<0>();
      reader.free(stage);
      add(sums, last, kParts - 1, factors);
    };
    const auto from = begin_stage(even);
    if constexpr (per_stage == 2) {
      end_first(sums, reader, from, even, odd);
      DISTMM_NO_UNROLL
      for (; stages > 1; --stages) next_stage(odd, even);
      finish(odd);
    } else {
      DISTMM_NO_UNROLL
      for (; stages > 2; stages -= 2) {
        next_stage(even, odd);
        next_stage(odd, even);
      }
      if (stages == 1) return finish(even);
      next_stage(even, odd);
      finish(odd);
    }
  }

  // Adds a stage's first partial, behind its second.
  template <class Reader>
  DISTMM_DEVICE static void end_first(Sums& sums, Reader& reader, typename Reader::Starts from,
                                      Partial& first, Partial& second) {
    const auto factors = reader.factors(0);
    issue<Reader>(second, from, Reader::k_blocks - 1, kParts - 1);
    ptx::wgmma_wait<1>();
    add(sums, first, 0, factors);
  }

  // With one, it adds while the other warpgroup has the tensor cores. What the next stage needs is
  // got ready before the wait, where it costs nothing.
  template <class Reader>
  DISTMM_DEVICE void alternate(Sums& sums, Reader& reader, int stages) {
    static_assert(Reader::k_blocks == 1);
    Partial partial;
    decltype(reader.factors(0)) factors, next_factors;
    const auto land = [&] {
      reader.wait_filled();
      next_factors = reader.factors(0);
    };
    const auto multiply = [&](auto from) {
      factors = next_factors;
      DISTMM_UNROLL
      for (int part = 0; part < kParts; ++part) {
        if (part > 0) {
          ptx::wgmma_wait<0>();
          add(sums, partial, part - 1, factors);
        }
        if constexpr (kTakesTurns) take_turn(reader.warpgroup(), part);
        issue<Reader>(partial, from, 0, part);
      }
      return reader.advance();
    };
    const auto finish = [&](int stage) {
      ptx::wgmma_wait<0>();
      reader.free(stage);
      add(sums, partial, kParts - 1, factors);
    };
    const auto first = reader.starts();
    land();
    int in_flight = multiply(first);
    DISTMM_NO_UNROLL
    for (int stage = 1; stage < stages; ++stage) {
      const auto from = reader.starts();
      if constexpr (kTakesTurns) land();
      finish(in_flight);
      if constexpr (!kTakesTurns) land();
      in_flight = multiply(from);
    }
    finish(in_flight);
  }

  // Staggers the two warpgroups, so that they don't both add at once.
  DISTMM_DEVICE void take_turn(int warpgroup, int part) {
    wait_or_trap(turns_[warpgroup], part ^ warpgroup ^ 1);
    ptx::warp_sync();  // no lane is still waiting when the turn comes round again
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(turns_[warpgroup ^ 1]);
  }

  ptx::Mbarrier turns_[2];
};

}  // namespace distmm
