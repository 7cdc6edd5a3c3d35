// Hopper's mainloop: each warpgroup accumulates 64 rows of the tile in its registers.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/pipeline.cuh"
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

  // Each lane takes its own index from the shuffle. The compiler can't see that, so it doesn't hold
  // the epilogue's addresses in registers through the mainloop.
  DISTMM_DEVICE explicit RegisterStage(const float (&sums)[Tile::cols / 2])
      : sums_(sums), thread_(ptx::warp_broadcast(ptx::thread_index(), ptx::lane_index())) {}

  template <int First, int Cols, class Visit>
  DISTMM_DEVICE void for_each_fragment(Visit&& visit) const {
    const int row = thread_ / kWarpSize * 16 + thread_ % kWarpSize / 4;
    const int col = thread_ % 4 * 2;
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
  u32 thread_;
};

template <class ElementType, class TileType>
struct MainloopSm90 {
  using Element = ElementType;
  using Tile = TileType;
  using Stage = RegisterStage<Tile>;
  static constexpr int warps = Stage::warps;

  // The mainloop's shared memory, in at most `Bytes`.
  template <int Bytes>
  struct Pipeline {
    using Steps = OperandStep<Tile>[kStageSteps<Tile>];
    static constexpr int depth = (Bytes - alignof(Steps)) / int{sizeof(Steps)};
    static_assert(depth >= 2, "the writer's CTiles leaves no room for operands");

    Steps stages[depth];
    Ring<depth> ring;

    // A stage is refilled by the whole cluster, so each of its warps must free it.
    DISTMM_DEVICE void init() { ring.init(1, warps * Tile::cluster); }
  };

  // On every thread, after one has called the `init` of all shared memory.
  template <class Shared>
  DISTMM_DEVICE static void enter(Shared&) {
    ptx::block_sync();
    if constexpr (Tile::cluster > 1) ptx::cluster_sync_relaxed();
  }

  // On every thread, last.
  template <class Shared>
  DISTMM_DEVICE static void leave(Shared&) {
    // A block's shared memory must outlive the last signal that its cluster sends there.
    if constexpr (Tile::cluster > 1) ptx::cluster_sync_relaxed();
  }

  // On the load warp. The blocks of a cluster each fetch a share of b for all.
  template <class Shared, class Walk, class BeginTile>
  DISTMM_DEVICE static void load(Shared& shared, Walk walk, int k, BeginTile&& begin_tile) {
    constexpr int steps = kStageSteps<Tile>;
    constexpr int share = Tile::cols / kPanelSide / Tile::cluster;
    static_assert(share >= 1, "each block of a cluster loads whole panels of b");
    const int skip = ptx::block_index() % Tile::cluster * share;
    const int stages = stages_of(k);
    typename decltype(shared.ring)::Cursor at;
    for (; !walk.done(); walk.advance()) {
      const TileSource from = begin_tile(walk.tile());
      const u32 lines = from.a.layout.lines + from.b.layout.lines * Tile::cluster;
      if (ptx::elect_one()) {
        auto next = at;
        DISTMM_NO_UNROLL
        for (int stage = 0; stage < stages; ++stage, next.advance()) {
          shared.ring.wait_freed(next);
          ptx::Mbarrier& landed = shared.ring.filled[next.index];
          ptx::mbarrier_arrive_expect(landed, steps * lines * kSwizzleBytes);
          DISTMM_UNROLL
          for (int i = 0; i < steps; ++i) {
            auto& to = shared.stages[next.index][i];
            const int first = (stage * steps + i) * kStepElements<Element>;
            from.a.load<Tile::rows / kPanelSide, 1>(to.a, landed, 0, first);
            from.b.load<share, Tile::cluster>(to.b + skip, landed, skip, first);
          }
        }
      }
      ptx::warp_sync();
      at.advance(stages);
    }
  }

  // Calls `write(stage, tile)` on every warp for each tile of the walk.
  template <class Shared, class Loader, class Walk, class Write>
  DISTMM_DEVICE static void run(Shared& shared, const Loader& loader, Walk walk, int k,
                                Write&& write) {
    const int stages = stages_of(k);
    typename decltype(shared.ring)::Cursor at;
    const int panel = ptx::warp_index() / 4;
    for (; !walk.done(); walk.advance()) {
      float sums[Tile::cols / 2];
      // wgmma takes the layouts as immediates. Branching here lets one kernel serve all four.
      if (loader.a_transposed()) {
        if (loader.b_transposed()) {
          accumulate<true, true>(sums, shared, at, panel, stages);
        } else {
          accumulate<true, false>(sums, shared, at, panel, stages);
        }
      } else if (loader.b_transposed()) {
        accumulate<false, true>(sums, shared, at, panel, stages);
      } else {
        accumulate<false, false>(sums, shared, at, panel, stages);
      }
      Stage stage(sums);
      write(stage, walk.tile());
    }
  }

 private:
  static constexpr int kInstructionK = 32 / sizeof(Element);

  DISTMM_DEVICE static int stages_of(int k) {
    return ceil_div(k, kStepElements<Element> * kStageSteps<Tile>);
  }

  // An address as a descriptor holds it: in units of 16 bytes, without the bits that name a block.
  DISTMM_DEVICE static u32 start_of(const void* panels) {
    return (ptx::shared_address(panels) & 0x3ffff) / 16;
  }

  // The descriptor of consecutive panels.
  template <bool Transposed>
  DISTMM_DEVICE static u64 describe(u32 start) {
    constexpr u32 leading_bytes = Transposed ? kPanelBytes : 16;  // between panels; else unused
    constexpr u64 stride_bytes = 8 * kSwizzleBytes;               // between groups of 8 lines
    constexpr u64 swizzle_128 = 1;
    return (start + (leading_bytes / 16 << 16)) | stride_bytes / 16 << 32 | swizzle_128 << 62;
  }

  template <bool Transposed>
  DISTMM_DEVICE static constexpr u32 slice_offset(int step, int slice) {
    constexpr u32 slice_bytes = kInstructionK * (Transposed ? kSwizzleBytes : sizeof(Element));
    return (step * sizeof(OperandStep<Tile>) + slice * slice_bytes) / 16;
  }

  template <bool TransposeA, bool TransposeB, class Shared, class Cursor>
  DISTMM_DEVICE static void accumulate(float (&sums)[Tile::cols / 2], Shared& shared, Cursor& at,
                                       int panel, int stages) {
    const u32 first_a = start_of(shared.stages[0][0].a[panel]);
    const u32 first_b = start_of(shared.stages[0][0].b);
    const auto multiply = [&](bool add) {
      const int index = at.index;
      const u32 moved = index * u32{sizeof(shared.stages[0]) / 16};
      // The broadcasts make the compiler work the descriptors out in uniform registers.
      const u32 a = ptx::warp_broadcast(first_a + moved, 0);
      const u32 b = ptx::warp_broadcast(first_b + moved, 0);
      shared.ring.wait_filled(at);
      ptx::wgmma_fence();
      DISTMM_UNROLL
      for (int step = 0; step < kStageSteps<Tile>; ++step) {
        DISTMM_UNROLL
        for (int slice = 0; slice < kStepElements<Element> / kInstructionK; ++slice) {
          ptx::wgmma<Element, TransposeA, TransposeB>(
              sums, describe<TransposeA>(a + slice_offset<TransposeA>(step, slice)),
              describe<TransposeB>(b + slice_offset<TransposeB>(step, slice)),
              add || step > 0 || slice > 0);
        }
      }
      ptx::wgmma_commit();
      at.advance();
      return index;
    };
    int in_flight = multiply(false);
    DISTMM_NO_UNROLL
    for (int stage = 1; stage < stages; ++stage) {
      if constexpr (warps == 4) {
        // A lone warpgroup keeps one stage in flight while it frees the one before.
        const int next = multiply(true);
        ptx::wgmma_wait<1>();
        free_stage(shared.ring.freed[in_flight]);
        in_flight = next;
      } else {
        // The warpgroups take turns on the tensor cores, so one's epilogue hides behind another.
        ptx::wgmma_wait<0>();
        free_stage(shared.ring.freed[in_flight]);
        in_flight = multiply(true);
      }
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
