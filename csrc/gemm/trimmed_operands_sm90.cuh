// The ring of operands for trimmed tiles (gemm/trim.cuh), and its two sides.
//
// A stage takes only the room that the launch's tiles need, so narrow ones have more stages. An SM
// can receive lines faster than it can ask for them, so the blocks of a cluster that share an
// operand take its k-blocks in turn, and each multicasts its own.
#pragma once

#include "gemm/operands_sm90.cuh"
#include "gemm/scheduler.cuh"
#include "ptx/launch.cuh"

namespace distmm {

// As a Ring, for blocks that fill each other's stages. One that doesn't need this block's turn may
// free a stage again before this block's load warp has seen it freed, and the ISA allows no arrival
// until a phase has been seen. So laps take two barriers in turn.
template <int Depth>
struct ClusterRing {
  struct Cursor {
    int index = 0;
    u32 lap = 0;

    DISTMM_DEVICE int freed() const { return 2 * index + lap % 2; }
  };

  ptx::Mbarrier filled[Depth];
  ptx::Mbarrier freed[2 * Depth];

  DISTMM_DEVICE void init(u32 consumers) {
    for (ptx::Mbarrier& barrier : filled) ptx::mbarrier_init(barrier, 1);
    for (ptx::Mbarrier& barrier : freed) ptx::mbarrier_init(barrier, consumers);
  }

  DISTMM_DEVICE void wait_filled(Cursor at) { wait_or_trap(filled[at.index], at.lap % 2); }
  DISTMM_DEVICE void wait_freed(Cursor at) {
    --at.lap;
    wait_or_trap(freed[at.freed()], at.lap / 2 % 2);
  }
};

// Lives in at most `Bytes` of shared memory. `Warps` warps of each block read it.
template <class Tile, int Warps, int Bytes, class Guest>
struct TrimmedPipeline {
  static constexpr int k_blocks = kHopperKBlocks<Tile>;
  static constexpr int room = Bytes - alignof(KBlock<Tile>);
  // The narrowest loop reads this many columns, however few the tile has.
  static constexpr int least_cols = Tile::cols - kPanelSide + kStepCols;
  static constexpr int least_depth = room / int{k_blocks * sizeof(KBlock<Tile>)};
  static constexpr int most_depth = room / (k_blocks * (Tile::rows + least_cols) * kSwizzleBytes);
  static_assert(least_depth >= 2);

  // Where the launch's k-blocks lie. Each is a KBlock that lacks the end of its b.
  class Places {
   public:
    DISTMM_DEVICE Places(const Trim& trim, bool b_transposed)
        : bytes_((Tile::rows + (b_transposed ? Tile::cols : greater(trim.cols, least_cols))) *
                 kSwizzleBytes) {}

    DISTMM_DEVICE u32 offset(int stage, int k_block) const {
      return (stage * k_blocks + k_block) * bytes_;
    }

    DISTMM_DEVICE void advance(auto& at) const {
      if (offset(++at.index + 1, 0) > room) at = {0, at.lap + 1};
    }

   private:
    u32 bytes_;
  };

  alignas(KBlock<Tile>) u8 operands[room];
  ClusterRing<most_depth> ring;
  Guest guest;

  // A stage is refilled by the whole cluster, so each of its warps must free it.
  DISTMM_DEVICE void init() { ring.init(Warps * ptx::cluster_blocks()); }
};

// On the load warp. All lanes loop, which keeps the loop in uniform registers.
template <class Element, class Tile, class Shared>
class TrimmedFetcher {
 public:
  DISTMM_DEVICE TrimmedFetcher(Shared& shared, const Problem& problem)
      : shared_(ptx::held_uniform(shared)),
        trim_(problem.trim),
        a_policy_(ptx::cache_policy(problem.streams_weights)),
        b_policy_(ptx::cache_policy(false)) {}

  // Each case has a loop of its own, since a small tile leaves little time for branches.
  template <class Source>
  DISTMM_DEVICE void load_tile(const Source& from, int stages) {
    if (trim_.across_shift) {
      trim_.down_shift ? load<true, true>(from, stages) : load<true, false>(from, stages);
    } else {
      trim_.down_shift ? load<false, true>(from, stages) : load<false, false>(from, stages);
    }
  }

 private:
  using Panel = u8[kPanelBytes];

  // The blocks that share an operand.
  struct Sharers {
    int last, own;  // places among them; their number is a power of two
    u16 blocks;
  };

  template <bool SharesA, bool SharesB, class Source>
  DISTMM_DEVICE void load(const Source& from, int stages) {
    constexpr int down = Tile::rows / kPanelSide, across = Tile::cols / kPanelSide;
    const typename Shared::Places places(trim_, from.b.layout.transposed);
    const u32 lines = from.a.template lines<down>() + from.b.template lines<across>();
    const int height = 1 << trim_.down_shift;
    const int row = trim_.row(ptx::block_index()), col = trim_.col(ptx::block_index());
    const Sharers a{1, col, u16((1 | 1 << height) << row)};
    const Sharers b{height - 1, row, u16(((1 << height) - 1) << col * height)};
    ptx::wait_for_last_launch();
    DISTMM_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage, places.advance(at_)) {
      shared_.ring.wait_freed(at_);
      if (ptx::elect_one()) {
        ptx::mbarrier_arrive_expect(shared_.ring.filled[at_.index],
                                    Shared::k_blocks * lines * kSwizzleBytes);
        fetch<0, down, SharesA>(from.a, a, places, stage, a_policy_);
        fetch<down, across, SharesB>(from.b, b, places, stage, b_policy_);
      }
    }
  }

  // Loads this block's share of one operand, into a stage's panels from `First` on.
  template <int First, int Panels, bool Shares, class Operand>
  DISTMM_DEVICE void fetch(const Operand& from, Sharers sharers, typename Shared::Places places,
                           int stage, ptx::CachePolicy policy) {
    constexpr int k_blocks = Shared::k_blocks;
    static_assert(k_blocks <= 2, "a block has at most one turn in a stage");
    ptx::Mbarrier& landed = shared_.ring.filled[at_.index];
    const auto copy = [&](void* to, const ptx::TensorMap& map, int x, int y, int z) {
      if constexpr (Shares) {
        ptx::tma_load_multicast(to, map, landed, policy, x, y, z, sharers.blocks);
      } else {
        ptx::tma_load(to, map, landed, policy, x, y, z);
      }
    };
    const auto load_k_block = [&](int i) {
      Panel* const to = reinterpret_cast<Panel*>(shared_.operands + places.offset(at_.index, i));
      const int k = (stage * k_blocks + i) * kKBlockElements<Element>;
      from.template for_each_box<Panels>(to + First, 0, k, copy);
    };
    if constexpr (Shares) {
      const int turn = (sharers.own - stage * k_blocks) & sharers.last;
      if (turn < k_blocks) load_k_block(k_blocks > 1 ? turn : 0);
    } else {
      DISTMM_UNROLL
      for (int i = 0; i < k_blocks; ++i) load_k_block(i);
    }
  }

  Shared& shared_;
  const Trim& trim_;
  ptx::CachePolicy a_policy_, b_policy_;
  typename decltype(Shared::ring)::Cursor at_;
};

// A warpgroup's side.
template <class Element, class Tile, class Shared>
class TrimmedReader : public OperandReader<Element, Tile, Shared> {
  using Base = OperandReader<Element, Tile, Shared>;

 public:
  DISTMM_DEVICE TrimmedReader(Shared& shared, const Trim& trim, bool b_transposed)
      : Base(shared), places_(trim, b_transposed) {}

  DISTMM_DEVICE typename Base::Starts starts(int k_block) const {
    const u32 first =
        Base::start_of(this->shared_.operands) + places_.offset(this->at_.index, k_block) / 16;
    return {u32(ptx::warp_broadcast(first + this->warpgroup() * kPanelBytes / 16, 0)),
            u32(ptx::warp_broadcast(first + Tile::rows * kSwizzleBytes / 16, 0))};
  }

  DISTMM_DEVICE int advance() {
    const int stage = this->at_.freed();
    places_.advance(this->at_);
    return stage;
  }

  DISTMM_DEVICE void free(int stage) {
    if (ptx::lane_index() < ptx::cluster_blocks()) {
      ptx::mbarrier_arrive_cluster(this->shared_.ring.freed[stage], ptx::lane_index());
    }
  }

 private:
  typename Shared::Places places_;
};

}  // namespace distmm
