// Which rows belong to which expert. Only the GPU knows, so the kernel reads it.
#pragma once

#include "ptx/collective.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// Where each expert's rows end. Whatever they hold, the experts get runs of the matrix's rows that
// follow each other: an offset counts as no less than those before it, and no more than `rows`.
struct Offsets {
  const u8* data;
  i64 stride_bytes;
  int experts, rows;
  int wide;  // they have 64 bits, not 32

  // Zero past the last expert.
  DISTMM_DEVICE int at(int expert) const {
    if (expert >= experts) return 0;
    const u8* const from = data + expert * stride_bytes;
    const i64 given =
        wide ? *reinterpret_cast<const i64*>(from) : *reinterpret_cast<const int*>(from);
    return greater<i64>(0, lesser<i64>(given, rows));
  }

  // On a whole warp: where the last expert's rows end.
  DISTMM_DEVICE int end() const {
    int most = 0;
    DISTMM_NO_UNROLL
    for (int first = 0; first < experts; first += kWarpSize) {
      most = greater(most, at(first + ptx::lane_index()));
    }
    return ptx::redux_max<kWarpSize>(most);
  }
};

// Numbers the experts' units of work one after the other, and finds a unit by its number. A whole
// warp uses it, and each lane holds one expert.
class ExpertCursor {
 public:
  struct Found {
    int expert;  // negative if the units have run out
    int start, end;
    int unit;  // among the expert's own
  };

  // `index` never falls from one call to the next. `units(rows)` counts those of an expert.
  template <class Units>
  DISTMM_DEVICE Found seek(const Offsets& offsets, int index, Units&& units) {
    const int lane = ptx::lane_index();
    DISTMM_NO_UNROLL
    while (ptx::warp_ballot(units_end_ <= index) == ptx::kAllLanes) {
      first_ += kWarpSize;
      if (first_ >= offsets.experts) return {-1};
      const int before = of(end_, kWarpSize - 1), units_before = of(units_end_, kWarpSize - 1);
      end_ = scan(greater(before, offsets.at(first_ + lane)), greater<int>);
      const int previous = of(end_, lane - 1);
      start_ = lane > 0 ? previous : before;
      units_ = first_ + lane < offsets.experts ? units(end_ - start_) : 0;
      units_end_ = units_before + scan(units_, [](int a, int b) { return a + b; });
    }
    const int at = ptx::count_bits(ptx::warp_ballot(units_end_ <= index));
    return {first_ + at, of(start_, at), of(end_, at), index - of(units_end_ - units_, at)};
  }

 private:
  DISTMM_DEVICE static int of(int value, int lane) {
    return ptx::warp_broadcast(value, lane & (kWarpSize - 1));
  }

  template <class Join>
  DISTMM_DEVICE static int scan(int value, Join&& join) {
    DISTMM_UNROLL
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int other = of(value, ptx::lane_index() - step);
      if (ptx::lane_index() >= step) value = join(other, value);
    }
    return value;
  }

  int first_ = -kWarpSize;
  int start_ = 0, end_ = 0, units_ = 0, units_end_ = 0;
};

}  // namespace distmm
