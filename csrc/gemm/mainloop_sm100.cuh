// Blackwell's mainloop: one thread multiplies into one of two accumulators in tensor memory, while
// four warps hand the other to the writer. A cluster is a pair: each block loads its own rows of a
// and half of b, and the first block's thread multiplies for both.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/mainloop_sm100_descriptors.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/scheduler.cuh"
#include "ptx/sync.cuh"
#include "ptx/tcgen05.cuh"

namespace distmm {

// A finished tile, as a writer sees it. See writers/output_writer.cuh.
template <class TileType>
class TensorMemoryAccumulator {
 public:
  using Tile = TileType;
  static constexpr int warps = 4;
  static constexpr int fragment_cols = 2;

  DISTMM_DEVICE TensorMemoryAccumulator(u32 address, ptx::Mbarrier& freed)
      : address_(address + (ptx::warp_index() * kWarpSize << 16)), freed_(freed) {}

  template <int First, int Cols, class Visit>
  DISTMM_DEVICE void for_each_fragment(Visit&& visit) const {
    constexpr int run = lesser(Cols, kRunCols);
    constexpr int down = kWarpRows / 16, squares = down * run / 16;
    float sums[squares][8];
    ptx::warp_sync();  // the writer's waits may have parted the lanes
    DISTMM_UNROLL
    for (int i = 0; i < squares; ++i) {
      ptx::tcgen05_load(sums[i], address_ + (i % down * 16 << 16) + First + i / down * 16);
    }
    ptx::tcgen05_wait_loads();
    const int row = ptx::thread_index() / kWarpSize * kWarpRows + ptx::lane_index() / 4;
    const int col = First + ptx::lane_index() % 4 * 2;
    DISTMM_UNROLL
    for (int i = 0; i < squares; ++i) {
      DISTMM_UNROLL
      for (int j = 0; j < 4; ++j) {
        visit(row + i % down * 16 + j % 2 * 8, col + i / down * 16 + j / 2 * 8,
              Vector<float, 2>{sums[i][2 * j], sums[i][2 * j + 1]});
      }
    }
    if constexpr (run < Cols) for_each_fragment<First + run, Cols - run>(visit);
  }

  DISTMM_DEVICE void release() const {
    ptx::tcgen05_fence_before_sync();  // this thread's loads precede the next tile's first MMA
    if constexpr (Tile::cluster == 1) {
      ptx::mbarrier_arrive(freed_);
    } else {
      ptx::mbarrier_arrive_cluster(freed_, 0);
    }
  }

 private:
  // A quarter of the rows lies at the start of each warp's 32 lanes.
  static constexpr int kWarpRows = Tile::rows / warps;
  // How many columns a thread holds in registers at once.
  static constexpr int kRunCols = 32;

  u32 address_;
  ptx::Mbarrier& freed_;
};

template <class ElementType, class TileType>
struct MainloopSm100 {
  using Element = ElementType;
  using Tile = TileType;
  using Accumulator = TensorMemoryAccumulator<Tile>;
  static constexpr int mma_warp = Accumulator::warps;
  static constexpr int warps = mma_warp + 1;
  // How many elements of K a stage holds.
  static constexpr int stage_k = kStageKBlocks<Tile> * kKBlockElements<Element>;

  static_assert(Tile::cluster <= 2 && Tile::cols <= 256 && !Tile::splits_k);
  static_assert(Tile::rows == 128 || (Tile::rows == 64 && Tile::cluster == 1));
  static_assert(Tile::cols % (kPanelSide * Tile::cluster) == 0, "a block loads whole panels of b");

  // What one block holds of the operands.
  using Share = TileShape<Tile::rows, Tile::cols / Tile::cluster, 1>;

  // The mainloop's shared memory, in at most `Bytes`.
  template <int Bytes, class Guest>
  struct Pipeline {
    using Stage = KBlock<Share>[kStageKBlocks<Tile>];
    static constexpr int depth = (Bytes - alignof(Stage)) / int{sizeof(Stage)};
    static_assert(depth >= 2, "the writer's CTiles leaves no room for operands");

    Stage stages[depth];
    // Of a pair's barriers, those that the multiplying thread waits on are the first block's.
    Ring<depth> ring;
    Ring<2> sums;
    u32 tensor_memory;
    Guest guest;

    DISTMM_DEVICE void init() {
      ring.init(Tile::cluster, 1);
      sums.init(1, Accumulator::warps * kWarpSize * Tile::cluster);
    }
  };

  // On every thread, after some have called the `init` of all shared memory.
  template <class Shared>
  DISTMM_DEVICE static void enter(Shared& shared) {
    // The other block has started, and its barriers exist.
    if constexpr (kPaired) ptx::cluster_sync_relaxed();
    if (ptx::warp_index() == mma_warp) {
      ptx::tcgen05_alloc<Tile::cluster>(shared.tensor_memory, kColumns);
      ptx::tcgen05_relinquish<Tile::cluster>();
    }
    ptx::tcgen05_fence_before_sync();
    ptx::block_sync();  // the allocation precedes this block's loads, and so every MMA
    ptx::tcgen05_fence_after_sync();
  }

  // On every thread, last.
  template <class Shared>
  DISTMM_DEVICE static void leave(Shared& shared) {
    // Both blocks' accesses precede either's deallocation, and their signals its exit.
    ptx::tcgen05_fence_before_sync();
    kPaired ? ptx::cluster_sync() : ptx::block_sync();
    ptx::tcgen05_fence_after_sync();
    if (ptx::warp_index() == mma_warp) {
      ptx::tcgen05_dealloc<Tile::cluster>(shared.tensor_memory, kColumns);
    }
  }

  // On the load warp.
  template <class Shared, LoadWalk Walk, class BeginTile>
  DISTMM_DEVICE static void load(Shared& shared, const Problem&, Walk walk,
                                 BeginTile&& begin_tile) {
    walk.start();
    typename decltype(shared.ring)::Cursor at;
    for (; !walk.done(); walk.advance()) {
      const auto from = begin_tile(walk.tile());
      const KRange k = walk.k_range();
      if (ptx::elect_one()) {
        auto next = at;
        DISTMM_NO_UNROLL
        for (int stage = 0; stage < k.stages; ++stage, next.advance()) {
          shared.ring.wait_freed(next);
          load_stage(shared.stages[next.index], shared.ring.filled[next.index], from, k, stage);
        }
      }
      ptx::warp_sync();
      at.advance(k.stages);
    }
    // The last commits signal this block's shared memory, which must outlive them.
    DISTMM_NO_UNROLL
    for (int i = 0; i < Shared::depth; ++i, at.advance()) shared.ring.wait_freed(at);
  }

  // Calls `write(accumulator, tile, shape)` on the accumulator's warps for each tile of the walk.
  template <class Shared, class Loader, SumWalk Walk, class Write>
  DISTMM_DEVICE static void run(Shared& shared, const Loader& loader, Walk walk, Write&& write) {
    walk.start();
    if (ptx::warp_index() == mma_warp) return multiply(shared, loader, walk);
    for (Ring<2>::Cursor sums; !walk.done(); walk.advance(), sums.advance()) {
      shared.sums.wait_filled(sums);
      ptx::tcgen05_fence_after_sync();  // the tile's MMAs precede this thread's loads
      Accumulator accumulator(address_of(shared, sums), shared.sums.freed[sums.index]);
      write(accumulator, walk.tile(), walk.shape());
    }
  }

 private:
  static constexpr bool kPaired = Tile::cluster == 2;
  // Two accumulators, in a power of two.
  static constexpr u32 kColumns = Tile::cols > 128 ? 512 : 2 * Tile::cols;

  DISTMM_DEVICE static int place_in_pair() { return ptx::block_index() % Tile::cluster; }

  template <class Shared>
  DISTMM_DEVICE static u32 address_of(const Shared& shared, Ring<2>::Cursor sums) {
    return shared.tensor_memory + sums.index * Tile::cols;
  }

  template <class Stage, class Source>
  DISTMM_DEVICE static void load_stage(Stage& to, ptx::Mbarrier& landed, const Source& from,
                                       KRange k, int stage) {
    constexpr int b_panels = Share::cols / kPanelSide;
    const u32 lines = from.a.layout.lines + from.b.template lines<b_panels>();
    const u32 bytes = kStageKBlocks<Tile> * lines * kSwizzleBytes;
    if constexpr (kPaired) {
      ptx::mbarrier_arrive_expect_pair(landed, bytes);
    } else {
      ptx::mbarrier_arrive_expect(landed, bytes);
    }
    const auto copy = [&](void* panel, const ptx::TensorMap& map, auto... at) {
      if constexpr (kPaired) {
        ptx::tma_load_pair(panel, map, landed, at...);
      } else {
        ptx::tma_load(panel, map, landed, ptx::cache_policy(false), at...);
      }
    };
    DISTMM_UNROLL
    for (int i = 0; i < kStageKBlocks<Tile>; ++i) {
      const int first = k.begin + stage * stage_k + i * kKBlockElements<Element>;
      from.a.template for_each_box<Tile::rows / kPanelSide>(to[i].a, 0, first, copy);
      from.b.template for_each_box<b_panels>(to[i].b, place_in_pair() * b_panels, first, copy);
    }
  }

  // On a whole warp. One thread of the cluster issues the MMAs.
  template <class Shared, class Loader, class Walk>
  DISTMM_DEVICE static void multiply(Shared& shared, const Loader& loader, Walk walk) {
    static_assert(kBPanelCols<Loader> == kPanelSide);
    const PanelDescriptor<Element> a(shared.stages[0][0].a, loader.a_transposed());
    const PanelDescriptor<Element> b(shared.stages[0][0].b, loader.b_transposed());
    const u32 instruction = instruction_descriptor<Element>(
        Tile::rows * Tile::cluster, Tile::cols, loader.a_transposed(), loader.b_transposed());
    typename decltype(shared.ring)::Cursor at;
    for (Ring<2>::Cursor sums; !walk.done(); walk.advance(), sums.advance()) {
      if (place_in_pair() == 0 && ptx::elect_one()) {
        const int stages = walk.count_stages([&] { shared.ring.wait_filled(at); });
        const u32 d = address_of(shared, sums);
        shared.sums.wait_freed(sums);
        DISTMM_NO_UNROLL
        for (int stage = 0; stage < stages; ++stage, at.advance()) {
          shared.ring.wait_filled(at);
          ptx::tcgen05_fence_after_sync();  // both waits precede the MMAs
          DISTMM_UNROLL
          for (int i = 0; i < kStageKBlocks<Tile> * kKBlockSlices; ++i) {
            const u32 k_block = at.index * kStageKBlocks<Tile> + i / kKBlockSlices;
            const u32 bytes = k_block * sizeof(KBlock<Share>);
            ptx::tcgen05_mma<Element, Tile::cluster>(d, a.at(bytes, i % kKBlockSlices),
                                                     b.at(bytes, i % kKBlockSlices), instruction,
                                                     stage > 0 || i > 0);
          }
          ptx::tcgen05_commit<Tile::cluster>(shared.ring.freed[at.index]);
        }
        ptx::tcgen05_commit<Tile::cluster>(shared.sums.filled[sums.index]);
      }
      ptx::warp_sync();
    }
  }
};

}  // namespace distmm
