// Scales that change with each k-block of 8-bit operands. The load warp copies them into shared
// memory beside each stage, whatever their strides, and they multiply that k-block's sums as those
// are added to the total (gemm/promotion_sm90.cuh).
#pragma once

#include "gemm/loader.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// Each row of a has a float. One `Stored` serves `Cols` columns of b: 128 or one. No block of b
// ends within a run of `Run` of a tile's columns.
template <int Cols, class Stored, int Run>
struct BlockScales {
  static constexpr bool present = true;
  static constexpr bool by_column = Cols == 1, narrow = sizeof(Stored) < 4;
  static constexpr int registers = by_column ? 32 : 16;  // that they take from each thread
  static_assert(by_column ? !narrow : Cols == kScaleBlock);

  // Those of one k-block for one tile.
  template <class Tile>
  struct alignas(16) Slot {
    static constexpr int step = by_column ? 1 : Run, count = Tile::cols / step;

    Vector<float, 2> a[Tile::rows / 2];  // the rows that a thread holds, which are 8 apart
    u32 b[count];
    u8 shifts[narrow ? count : 1];  // where a narrow scale lies in its word

    DISTMM_DEVICE float* of_row(u32 row) {
      return &a[0][0] + (row / 16 * 16 + row % 8 * 2 + row / 8 % 2);
    }
  };

  // A lane's share of the copies for one tile. Gathered rows bring their own scales.
  template <class Tile>
  class Fetcher {
    using To = Slot<Tile>;

   public:
    template <class Source>
    DISTMM_DEVICE Fetcher(const Source& from, int k) : last_k_(k - 1) {
      if constexpr (!Tile::gathered) {
        DISTMM_UNROLL
        for (int i = 0; i < kRows; ++i) a_[i] = held(from.a.template scales<float>(nth(i)));
      }
      DISTMM_UNROLL
      for (int i = 0; i < kCols; ++i) {
        b_[i] = held(from.b.template scales<Stored, Cols>(nth(i) % To::count * To::step));
      }
    }

    // On the whole warp, before the k-block at `k` is announced to the stage's barrier.
    DISTMM_DEVICE void note_shifts(To& to, int k) const {
      if constexpr (narrow) {
        if (nth(0) < To::count)
          to.shifts[nth(0)] = reinterpret_cast<u64>(b_[0].at(k_block(k))) % 4 * 8;
        ptx::warp_sync();  // the shifts precede that announcement
      }
    }

    DISTMM_DEVICE void fetch(To& to, int k) const {
      DISTMM_UNROLL
      for (int i = 0; i < kCols; ++i) {
        if (nth(i) < To::count) ptx::copy_word_async(&to.b[nth(i)], b_[i].at(k_block(k)));
      }
      float* const first = to.of_row(ptx::lane_index());
      DISTMM_UNROLL
      for (int i = 0; i < kRows && !Tile::gathered; ++i)
        ptx::copy_word_async(first + i * kWarpSize, a_[i].at(k_block(k)));
    }

   private:
    static constexpr int kRows = Tile::rows / kWarpSize, kCols = ceil_div(To::count, kWarpSize);

    DISTMM_DEVICE static int nth(int i) { return i * kWarpSize + ptx::lane_index(); }
    // Keeps the compiler from working the address out again for each stage.
    template <class T>
    DISTMM_DEVICE static ScaleRun<T> held(ScaleRun<T> run) {
      return {ptx::opaque(run.first), run.stride_bytes};
    }
    // A stage may reach past K, where its zeros need some scale that is a number.
    DISTMM_DEVICE int k_block(int k) const { return u32(lesser(k, last_k_)) / kScaleBlock; }

    ScaleRun<float> a_[kRows];
    ScaleRun<Stored> b_[kCols];
    int last_k_;
  };

  // What one thread multiplies a k-block's sums by. Both kinds of scale give the same bits.
  template <class Tile>
  class Factors {
   public:
    Factors() = default;

    // Only loads, so that nothing waits for them before the next wgmma is issued.
    DISTMM_DEVICE explicit Factors(const Slot<Tile>& slot)
        : slot_(&slot), a_(slot.a[u32(ptx::thread_index()) / 4]) {
      DISTMM_UNROLL
      for (int i = 0; i < kRuns && !by_column; ++i) {
        b_[i] = slot.b[i];
        if constexpr (narrow) shifts_[i] = slot.shifts[i];
      }
    }

    // For the thread's ith sum, in wgmma's order.
    DISTMM_DEVICE float added(float total, float sum, int i) const {
      const int col = i / 4 * 8;
      return total + sum * (a_[i / 2 % 2] * b_at(col, i % 2));
    }

   private:
    static constexpr int kRuns = Tile::cols / Run;

    DISTMM_DEVICE float b_at(int col, int neighbour) const {
      const int run = col / Run;
      if constexpr (by_column) {
        const auto* const pairs = reinterpret_cast<const Vector<float, 2>*>(slot_->b + col);
        return pairs[ptx::lane_index() % 4][neighbour];
      } else if constexpr (is_same<Stored, bf16>) {
        return bit_cast<float>(b_[run] >> shifts_[run] << 16);
      } else if constexpr (is_same<Stored, e8m0>) {
        // All zeros is a subnormal number in a float, and all ones is NaN. Both set this bit.
        const u32 exponent = b_[run] >> shifts_[run] & 0xff;
        return bit_cast<float>(exponent << 23 | u32{exponent - 1 >= 254} << 22);
      } else {
        return bit_cast<float>(b_[run]);
      }
    }

    const Slot<Tile>* slot_;
    Vector<float, 2> a_;
    u32 b_[kRuns];
    u8 shifts_[kRuns];
  };
};

struct NoBlockScales {
  static constexpr bool present = false;
  static constexpr int registers = 0;

  template <class Tile>
  struct Slot {};

  template <class Tile>
  struct Fetcher {
    DISTMM_DEVICE Fetcher(const auto&, int) {}
  };

  template <class Tile>
  struct Factors {
    Factors() = default;
    DISTMM_DEVICE explicit Factors(const Slot<Tile>&) {}
    DISTMM_DEVICE float added(float total, float sum, int) const { return total + sum; }
  };
};

}  // namespace distmm
