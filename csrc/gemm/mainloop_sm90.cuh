// Hopper's mainloop: each warpgroup accumulates 64 rows of the tile in its registers.
#pragma once

#include "gemm/loader.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

namespace distmm {

// A finished tile, as a writer sees it. See writers/output_writer.cuh.
template <class TileType>
class RegisterStage {
 public:
  using Tile = TileType;
  static constexpr int warps = Tile::rows / 16;
  static constexpr int fragment_cols = 2;

  DISTMM_DEVICE explicit RegisterStage(const float (&sums)[Tile::cols / 2]) : sums_(sums) {}

  template <int First, int Cols, class Visit>
  DISTMM_DEVICE void for_each_fragment(Visit&& visit) const {
    const int row = ptx::thread_index() / kWarpSize * 16 + ptx::lane_index() / 4;
    const int col = ptx::lane_index() % 4 * 2;
    DISTMM_UNROLL
    for (int j = First / 8; j < (First + Cols) / 8; ++j) {
      visit(row, j * 8 + col, Vector<float, 2>{sums_[4 * j], sums_[4 * j + 1]});
      visit(row + 8, j * 8 + col, Vector<float, 2>{sums_[4 * j + 2], sums_[4 * j + 3]});
    }
  }

  // The registers are free once the writer returns.
  DISTMM_DEVICE void release() const {}

 private:
  const float (&sums_)[Tile::cols / 2];
};

template <class ElementType, class TileType>
struct MainloopSm90 {
  using Element = ElementType;
  using Tile = TileType;
  using Stage = RegisterStage<Tile>;
  static constexpr int warps = Stage::warps;
  // A stage is refilled by the whole cluster, so each of its warps must free it.
  static constexpr int stage_readers = warps * Tile::cluster;

  // Calls `write(stage, tile)` on every warp for each tile of the walk.
  template <class Shared, class Loader, class Walk, class Write>
  DISTMM_DEVICE static void run(Shared& shared, const Loader& loader, Walk walk, int steps,
                                Write&& write) {
    typename decltype(shared.ring)::Cursor at;
    const int panel = ptx::warp_index() / 4;
    for (; !walk.done(); walk.advance()) {
      float sums[Tile::cols / 2];
      // wgmma takes the layouts as immediates. Branching here lets one kernel serve all four.
      if (loader.a_transposed()) {
        if (loader.b_transposed()) {
          accumulate<true, true>(sums, shared, at, panel, steps);
        } else {
          accumulate<true, false>(sums, shared, at, panel, steps);
        }
      } else if (loader.b_transposed()) {
        accumulate<false, true>(sums, shared, at, panel, steps);
      } else {
        accumulate<false, false>(sums, shared, at, panel, steps);
      }
      Stage stage(sums);
      write(stage, walk.tile());
    }
  }

 private:
  static constexpr int kInstructionK = 32 / sizeof(Element);

  // The descriptor of slice `slice` of K in consecutive panels.
  template <bool Transposed>
  DISTMM_DEVICE static u64 describe(const void* panels, int slice) {
    constexpr u32 leading_bytes = Transposed ? kPanelBytes : 16;  // between panels; else unused
    constexpr u64 stride_bytes = 8 * kSwizzleBytes;               // between groups of 8 lines
    constexpr u64 swizzle_128 = 1;
    constexpr u32 slice_bytes = kInstructionK * (Transposed ? kSwizzleBytes : sizeof(Element));
    // In a cluster, an address's upper bits name the block.
    const u32 start = (ptx::shared_address(panels) & 0x3ffff) / 16;
    const u32 low = start + u32{slice * slice_bytes / 16 + (leading_bytes / 16 << 16)};
    return low | stride_bytes / 16 << 32 | swizzle_128 << 62;
  }

  template <bool TransposeA, bool TransposeB, class Shared, class Cursor>
  DISTMM_DEVICE static void accumulate(float (&sums)[Tile::cols / 2], Shared& shared, Cursor& at,
                                       int panel, int steps) {
    const auto multiply = [&](bool add) {
      shared.ring.wait_filled(at);
      const OperandStage<Tile>& stage = shared.stages[at.index];
      ptx::wgmma_fence();
      DISTMM_UNROLL
      for (int slice = 0; slice < kStepElements<Element> / kInstructionK; ++slice) {
        ptx::wgmma<Element, TransposeA, TransposeB>(
            sums, describe<TransposeA>(stage.a[panel], slice), describe<TransposeB>(stage.b, slice),
            add || slice > 0);
      }
      ptx::wgmma_commit();
      const int index = at.index;
      at.advance();
      return index;
    };
    // One step stays in flight while the one before it is freed.
    int in_flight = multiply(false);
    DISTMM_NO_UNROLL
    for (int step = 1; step < steps; ++step) {
      const int next = multiply(true);
      ptx::wgmma_wait<1>();
      free_stage(shared.ring.freed[in_flight]);
      in_flight = next;
    }
    ptx::wgmma_wait<0>();
    ptx::pin_registers(sums);
    free_stage(shared.ring.freed[in_flight]);
  }

  DISTMM_DEVICE static void free_stage(ptx::Mbarrier& freed) {
    if constexpr (Tile::cluster == 1) {
      if (ptx::lane_index() == 0) ptx::mbarrier_arrive(freed);
    } else {
      if (ptx::lane_index() < Tile::cluster) ptx::mbarrier_arrive_cluster(freed, ptx::lane_index());
    }
  }
};

}  // namespace distmm
