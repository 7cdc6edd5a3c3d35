// Hopper's mainloop: each warpgroup accumulates 64 rows of the tile in its registers.
#pragma once

#include "gemm/block_scales.cuh"
#include "gemm/loader.cuh"
#include "gemm/operands_sm90.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/promotion_sm90.cuh"
#include "gemm/registers_sm90.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/split_sum.cuh"
#include "gemm/weight_prefetch.cuh"
#include "ptx/launch.cuh"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

namespace distmm {

// A finished tile, as a writer sees it. See writers/output_writer.cuh.
template <class TileType>
class RegisterAccumulator {
 public:
  using Tile = TileType;
  static constexpr int warps = Tile::rows / 16;
  static constexpr int fragment_cols = 2;

  DISTMM_DEVICE explicit RegisterAccumulator(const float (&sums)[Tile::cols / 2])
      : sums_(sums), thread_(late_thread_index()) {}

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

  // On a whole warp: stores four fragments in a row, rounded to 16 bits, in one instruction. They
  // cover 16 columns, and `place(row, col)` gives the address of 8 of those.
  template <class Place>
  DISTMM_DEVICE void store_four(const Vector<u32, 4>& words, Place&& place) const {
    ptx::store_matrices(place(thread_ / kWarpSize * 16 + thread_ % 16, (thread_ & 16) / 2), words);
  }

  // The registers are free once the writer returns.
  DISTMM_DEVICE void release() const {}

 private:
  const float (&sums_)[Tile::cols / 2];
  u32 thread_;
};

template <class ElementType, class TileType, class ScalingType = NoBlockScales,
          bool MayBorrow = false>
struct MainloopSm90 {
  using Element = ElementType;
  using Tile = TileType;
  using Scaling = ScalingType;
  using Accumulator = RegisterAccumulator<Tile>;
  static constexpr int warps = Accumulator::warps;
  // How many elements of K a stage holds.
  static constexpr int stage_k = kHopperKBlocks<Tile> * kKBlockElements<Element>;

  // The same for a kernel whose other four warps can spare most of their registers.
  using Borrowing = MainloopSm90<Element, Tile, Scaling, true>;

 private:
  using Registers = RegisterShares<Element, Tile, Scaling::present, MayBorrow>;
  // The warps whose lanes each copy a part of each stage. The load warp's copy scales.
  static constexpr int kCopyingWarps = Scaling::present + Tile::gathered * kGatherWarps;

 public:
  // The mainloop's shared memory, in at most `Bytes`. A small `Guest` fits beside its barriers.
  template <int Bytes, class Guest>
  struct Pipeline {
    using Stage = KBlock<Tile>[kHopperKBlocks<Tile>];
    using Scaling = ScalingType;
    using Scales = typename Scaling::template Slot<Tile>[kHopperKBlocks<Tile>];
    static constexpr int depth =
        (Bytes - alignof(Stage)) / int{sizeof(Stage) + Scaling::present * 2 * sizeof(Scales)};
    static_assert(depth >= 2, "the writer's CTiles leaves no room for operands");

    Stage stages[depth];
    Scales scales[2][depth];  // for each lap, since a stage is freed before its scales are used
    Ring<depth> ring;
    SplitSum<warps> split_sum;
    Promotion<Tile, Registers::multiplying - Scaling::registers> promotion;
    Guest guest;

    DISTMM_DEVICE void init() {
      // A stage is refilled by the whole cluster, so each of its warps must free it.
      ring.init(1 + kCopyingWarps * kWarpSize, warps * Tile::cluster);
      if constexpr (Tile::splits_k) split_sum.init();
      if constexpr (sizeof(Element) == 1) promotion.init();
    }
  };

  // On one warp: asks L2 for the first operands. A mainloop that has this also waits for the last
  // launch by itself, just before its first copy.
  template <class Source, LoadWalk Walk>
  DISTMM_DEVICE static void prefetch(const Source& from, const Walk& walk, int end) {
    if (!ptx::elect_one()) return;
    from.a.prefetch(walk.split() * stage_k);
    prefetch_weights<Element, Tile::cols, kHopperKBlocks<Tile>>(from.b, walk, end);
  }

  // On every thread, after some have called the `init` of all shared memory.
  template <class Shared>
  DISTMM_DEVICE static void enter(Shared&) {
    ptx::block_sync();
    if (Tile::cluster_blocks() > 1) ptx::cluster_sync_relaxed();
  }

  // On the last four warps, next.
  DISTMM_DEVICE static void lend_registers() {
    if constexpr (Registers::change) ptx::give_registers<Registers::last>();
  }

  // On every thread, last.
  template <class Shared>
  DISTMM_DEVICE static void leave(Shared&) {
    // A block's shared memory must outlive the last signal that its cluster sends there.
    if (!Tile::splits_k && Tile::cluster_blocks() > 1) ptx::cluster_sync_relaxed();
  }

  // On the load warp.
  template <class Shared, LoadWalk Walk, class BeginTile>
  DISTMM_DEVICE static void load(Shared& pipeline, const Problem& problem, Walk walk,
                                 BeginTile&& begin_tile) {
    Shared& shared = ptx::held_uniform(pipeline);
    const bool once = problem.streams_weights;
    walk.start();
    typename decltype(shared.ring)::Cursor at;
    for (u32 turn = 0; !walk.done(); walk.advance(), ++turn) {
      int early = 0;  // where K ends in the stages that got their b first
      const auto from = begin_tile(walk.tile(), [&](const auto& source) {
        if (turn > 0) return;
        const KRange k = walk.k_range();
        early = lesser(k.end, Shared::depth * walk.splits() * stage_k);
        auto first = at;
        load_tile<false, true>(shared, walk, first, source, {k.begin, early}, once);
      });
      if (turn > 0 && walk.splits() > 1 && walk.writes()) shared.split_sum.wait_added(turn - 1);
      KRange k = walk.k_range();
      if (early > 0) {
        load_tile<true, false>(shared, walk, at, from, {k.begin, early}, once);
        k.begin += early;
      }
      // The usual layout gets a loop with no branch, which takes half as long to go round.
      if (from.a.layout.transposed | from.b.layout.transposed) {
        load_tile(shared, walk, at, from, k, once);
      } else {
        const OperandLayout a{false, from.a.layout.batched, from.a.layout.lines};
        const OperandLayout b{false, from.b.layout.batched, from.b.layout.lines};
        load_tile(shared, walk, at, decltype(from){from.a.with(a), from.b.with(b)}, k, once);
      }
    }
    if constexpr (Scaling::present) ptx::wait_for_copies();  // the warp outlives its arrivals
  }

  // On the gather warps.
  template <class Shared, class Loader, class Walk>
  DISTMM_DEVICE static void gather(Shared& shared, const Loader& loader, Walk walk) {
    ptx::give_registers<Registers::gathering>();
    typename decltype(shared.ring)::Cursor at;
    for (walk.start(); !walk.done(); walk.advance()) {
      const KRange k = walk.k_range();
      auto from = loader.gatherer(walk.tile(), walk.shape(), k);
      DISTMM_NO_UNROLL
      for (int first = k.begin; first < k.end; first += stage_k, at.advance()) {
        shared.ring.wait_freed(at);
        DISTMM_UNROLL
        for (int i = 0; i < kHopperKBlocks<Tile>; ++i) {
          from.gather(shared.stages[at.index][i], shared.scales[at.lap][at.index][i],
                      first + i * kKBlockElements<Element>);
        }
        ptx::mbarrier_arrive_after_copies(shared.ring.filled[at.index]);
      }
    }
    ptx::wait_for_copies();  // the warp outlives its arrivals
  }

  // Calls `write(accumulator, tile, shape)` on every warp for each tile of the walk, if the block
  // writes.
  template <class Shared, class Loader, SumWalk Walk, class Write>
  DISTMM_DEVICE static void run(Shared& shared, const Loader& loader, Walk walk, Write&& write) {
    if constexpr (Registers::change) ptx::take_registers<Registers::multiplying>();
    walk.start();
    OperandReader<Element, Tile, Shared, kBPanelCols<Loader>> reader(shared);
    // A lone warpgroup keeps one stage in flight while it frees the one before, and so do several
    // if the ring can spare a stage. Else they take turns on the tensor cores.
    constexpr bool ahead = warps == 4 || Shared::depth > 4;
    for (u32 turn = 0; !walk.done(); walk.advance(), ++turn) {
      if constexpr (sizeof(Element) == 1) reader.make_uniform();
      float sums[Tile::cols / 2];
      const int stages = walk.count_stages([&] { reader.wait_filled(); });
      // wgmma takes the layouts as immediates. Branching here lets one kernel serve all four.
      if (has_no_rows(walk, reader.warpgroup())) {
        shared.promotion.template sit_out<Element>(sums, reader, stages);
      } else if constexpr (sizeof(Element) == 1) {
        shared.promotion.accumulate(sums, reader, stages);
      } else if (loader.a_transposed()) {
        if (loader.b_transposed()) {
          accumulate<true, true, ahead>(sums, reader, stages);
        } else {
          accumulate<true, false, ahead>(sums, reader, stages);
        }
      } else if (loader.b_transposed()) {
        accumulate<false, true, ahead>(sums, reader, stages);
      } else {
        accumulate<false, false, ahead>(sums, reader, stages);
      }
      if constexpr (Tile::splits_k) {
        if (walk.splits() > 1) {
          shared.split_sum.add_up(sums, shared.stages, walk.rows_left(), turn);
        }
        if (!walk.writes()) continue;
      }
      Accumulator accumulator(sums);
      write(accumulator, walk.tile(), walk.shape());
    }
  }

 private:
  // Most experts end within a tile. The other warpgroups then have the tensor cores to themselves.
  template <class Walk>
  DISTMM_DEVICE static bool has_no_rows(const Walk& walk, int warpgroup) {
    if constexpr (Tile::ragged && warps > 4) {
      return ptx::warp_ballot(walk.rows_left() <= warpgroup * kPanelSide);
    }
    return false;
  }

  // Loads a box into each of the cluster's first `Blocks` blocks.
  template <int Blocks>
  DISTMM_DEVICE static auto copier(ptx::Mbarrier& landed, ptx::CachePolicy policy) {
    return [&landed, policy](void* to, const ptx::TensorMap& map, auto... at) {
      if constexpr (Blocks == 1) {
        ptx::tma_load(to, map, landed, policy, at...);
      } else {
        ptx::tma_load_multicast(to, map, landed, policy, at..., (1 << Blocks) - 1);
      }
    };
  }

  // Where a cluster's blocks have different tiles, each fetches a share of b for all. All lanes
  // loop, which keeps the loop in uniform registers.
  template <bool A = true, bool B = true, class Shared, class Walk, class Cursor, class Source>
  DISTMM_DEVICE static void load_tile(Shared& shared, const Walk& walk, Cursor& at,
                                      const Source& from, KRange k, bool once) {
    constexpr int down = Tile::rows / kPanelSide;
    constexpr int share = Tile::cols / kPanelSide / Tile::cluster;
    static_assert(share >= 1, "each block of a cluster loads whole panels of b");
    const int skip = ptx::block_index() % Tile::cluster * share;
    const u32 lines =
        from.a.template lines<down>() + from.b.template lines<share>() * Tile::cluster;
    const typename Scaling::template Fetcher<Tile> scales(from, walk.shape().k);
    const ptx::CachePolicy a_policy = ptx::cache_policy(false), b_policy = ptx::cache_policy(once);
    ptx::wait_for_last_launch();
    DISTMM_NO_UNROLL
    for (int first = k.begin, end = ptx::redux_max<kWarpSize>(k.end); first < end;
         first += walk.splits() * stage_k) {
      if constexpr (B) shared.ring.wait_freed(at);
      ptx::Mbarrier& landed = shared.ring.filled[at.index];
      if constexpr (Scaling::present && B) {
        DISTMM_UNROLL
        for (int i = 0; i < kHopperKBlocks<Tile>; ++i) {
          scales.note_shifts(shared.scales[at.lap][at.index][i],
                             first + i * kKBlockElements<Element>);
        }
      }
      if (ptx::elect_one()) {
        if constexpr (B)
          ptx::mbarrier_arrive_expect(landed, kHopperKBlocks<Tile> * lines * kSwizzleBytes);
        DISTMM_UNROLL
        for (int i = 0; i < kHopperKBlocks<Tile>; ++i) {
          auto& to = shared.stages[at.index][i];
          const int at_k = first + i * kKBlockElements<Element>;
          if constexpr (B)
            from.b.template for_each_box<share>(to.b + skip, skip, at_k,
                                                copier<Tile::cluster>(landed, b_policy));
          if constexpr (A)
            from.a.template for_each_box<down>(to.a, 0, at_k, copier<1>(landed, a_policy));
        }
      }
      if constexpr (Scaling::present && A) {
        DISTMM_UNROLL
        for (int i = 0; i < kHopperKBlocks<Tile>; ++i) {
          scales.fetch(shared.scales[at.lap][at.index][i], first + i * kKBlockElements<Element>);
        }
        ptx::mbarrier_arrive_after_copies(landed);
      }
      at.advance();
    }
  }

  template <bool TransposeA, bool TransposeB, bool Ahead, class Reader>
  DISTMM_DEVICE static void accumulate(float (&sums)[Tile::cols / 2], Reader& reader, int stages) {
    // ptxas takes no instruction that needs more registers than the kernel starts with.
    constexpr int cols = Tile::cols / 2 < Registers::at_start ? Tile::cols : Tile::cols / 2;
    const auto multiply = [&](bool add) {
      const auto from = reader.starts();
      reader.wait_filled();
      ptx::wgmma_fence();
      DISTMM_UNROLL
      for (int i = 0; i < Reader::k_blocks; ++i) {
        DISTMM_UNROLL
        for (int col = 0; col < Tile::cols; col += cols) {
          auto& part = reinterpret_cast<float (&)[cols / 2]>(sums[col / 2]);
          Reader::template multiply<TransposeA, TransposeB>(part, from, i, col, add || i > 0);
        }
      }
      ptx::wgmma_commit();
      return reader.advance();
    };
    int in_flight = multiply(false);
    DISTMM_NO_UNROLL
    for (int stage = 1; stage < stages; ++stage) {
      if constexpr (Ahead) {
        const int next = multiply(true);
        ptx::wgmma_wait<1>();
        reader.free(in_flight);
        in_flight = next;
      } else {
        ptx::wgmma_wait<0>();
        reader.free(in_flight);
        in_flight = multiply(true);
      }
    }
    ptx::wgmma_wait<0>();
    ptx::pin_registers(sums);
    reader.free(in_flight);
  }
};

}  // namespace distmm
