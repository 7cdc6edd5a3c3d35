// Scales that change with each k-block of 8-bit operands. The load warp copies them into shared
// memory beside each stage, whatever their strides, and they multiply that k-block's sums as those
// are added to the total (gemm/promotion_sm90.cuh).
#pragma once

#include "gemm/loader.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// Each row of a has a float. One `Stored` serves `Cols` columns of b: 128 or one.
template <int Cols, class Stored>
struct BlockScales {
  static constexpr bool present = true;
  static constexpr bool by_column = Cols == 1, narrow = sizeof(Stored) < 4;
  static_assert(by_column ? !narrow : Cols == kScaleBlock);

  // Those of one k-block for one tile, which may start in the middle of a block of b.
  template <class Tile>
  struct alignas(16) Slot {
    static constexpr int step = by_column ? 1 : kPanelSide, count = Tile::cols / step;

    Vector<float, 2> a[Tile::rows / 2];  // the rows that a thread holds, which are 8 apart
    u32 b[count];
    u8 shifts[narrow ? count : 1];  // where a narrow scale lies in its word

    DISTMM_DEVICE float b_at(int index) const {
      if constexpr (is_same<Stored, bf16>) {
        return bit_cast<float>(b[index] >> shifts[index] << 16);
      } else if constexpr (is_same<Stored, e8m0>) {
        // All zeros is a subnormal number in a float, and all ones is NaN. Both set this bit.
        const u32 exponent = b[index] >> shifts[index] & 0xff;
        return bit_cast<float>(exponent << 23 | u32{exponent - 1 >= 254} << 22);
      } else {
        return bit_cast<float>(b[index]);
      }
    }
  };

  // A lane's share of the copies for one tile.
  template <class Tile>
  class Fetcher {
    using To = Slot<Tile>;

   public:
    template <class Source>
    DISTMM_DEVICE Fetcher(const Source& from, int k) : last_k_(k - 1) {
      DISTMM_UNROLL
      for (int i = 0; i < kRows; ++i) a_[i] = held(from.a.template scales<float>(nth(i)));
      DISTMM_UNROLL
      for (int i = 0; i < kCols; ++i) {
        b_[i] = held(from.b.template scales<Stored, Cols>(nth(i) % To::count * To::step));
      }
    }

    // On the whole warp, before the k-block at `k` is announced to the stage's barrier.
    DISTMM_DEVICE void fetch_b(To& to, int k) const {
      DISTMM_UNROLL
      for (int i = 0; i < kCols; ++i) {
        if (nth(i) >= To::count) continue;
        const Stored* const from = b_[i].at(k_block(k));
        ptx::copy_word_async(&to.b[nth(i)], from);
        if constexpr (narrow) to.shifts[nth(i)] = reinterpret_cast<u64>(from) % 4 * 8;
      }
      if constexpr (narrow) ptx::warp_sync();  // the shifts precede that announcement
    }

    DISTMM_DEVICE void fetch_a(To& to, int k) const {
      const u32 row = ptx::lane_index();
      float* const first = &to.a[0][0] + (row / 16 * 16 + row % 8 * 2 + row / 8 % 2);
      DISTMM_UNROLL
      for (int i = 0; i < kRows; ++i)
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

  // What one thread multiplies its sums by, for up to 128 columns from `first` on. Both kinds of
  // scale give the same bits.
  template <class Tile>
  class Factors {
   public:
    Factors() = default;

    DISTMM_DEVICE Factors(const Slot<Tile>& slot, int first) : slot_(&slot) {
      const Vector<float, 2> a = slot.a[u32(ptx::thread_index()) / 4];
      DISTMM_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int panel = lesser(first / kPanelSide + i, Tile::cols / kPanelSide - 1);
        const float b = by_column ? 1 : slot.b_at(panel);
        products_[i] = {a[0] * b, a[1] * b};
      }
    }

    // For the thread's ith sum from column `first` on, in wgmma's order.
    DISTMM_DEVICE float added(float total, float sum, int first, int i) const {
      const int col = first + i / 4 * 8;
      float factor = products_[col / kPanelSide - first / kPanelSide][i / 2 % 2];
      if constexpr (by_column) {
        const auto* const pairs = reinterpret_cast<const Vector<float, 2>*>(slot_->b + col);
        factor *= pairs[ptx::lane_index() % 4][i % 2];
      }
      return total + sum * factor;
    }

   private:
    const Slot<Tile>* slot_;
    Vector<float, 2> products_[2];  // for each panel and row
  };
};

struct NoBlockScales {
  static constexpr bool present = false;

  template <class Tile>
  struct Slot {};

  template <class Tile>
  struct Fetcher {
    DISTMM_DEVICE Fetcher(const auto&, int) {}
  };

  template <class Tile>
  struct Factors {
    Factors() = default;
    DISTMM_DEVICE Factors(const Slot<Tile>&, int) {}
    DISTMM_DEVICE float added(float total, float sum, int, int) const { return total + sum; }
  };
};

}  // namespace distmm
