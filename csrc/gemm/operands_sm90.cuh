// A warpgroup's side of the ring of operands: it multiplies 64 rows of each stage, and frees it.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/collective.cuh"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

namespace distmm {

// The k-blocks in a stage. With more columns, single k-blocks keep more of b in flight.
template <class Tile>
constexpr int kHopperKBlocks = Tile::cols == kPanelSide ? kStageKBlocks<Tile> : 1;

template <class Element, class Tile, class Shared, int BPanelCols = kPanelSide>
class OperandReader {
 public:
  static constexpr int k_blocks = kHopperKBlocks<Tile>;

  // Where a stage's panels start, as descriptors hold it.
  struct Starts {
    u32 a, b;
  };

  DISTMM_DEVICE explicit OperandReader(Shared& shared)
      : shared_(shared), warpgroup_(ptx::warp_index() / 4) {}

  DISTMM_DEVICE int warpgroup() const { return warpgroup_; }

  // The broadcasts make the compiler work the descriptors out in uniform registers, provided that
  // the result isn't carried round a loop.
  DISTMM_DEVICE Starts starts() const {
    const u32 moved = at_.index * u32{sizeof(shared_.stages[0]) / 16};
    return {u32(ptx::warp_broadcast(start_of(shared_.stages[0][0].a[warpgroup_]) + moved, 0)),
            u32(ptx::warp_broadcast(start_of(shared_.stages[0][0].b) + moved, 0))};
  }

  // Lets the loop that follows keep its place in uniform registers, though the loop over tiles
  // can't.
  DISTMM_DEVICE void make_uniform() {
    at_ = {ptx::redux_max<kWarpSize>(at_.index), ptx::redux_max<kWarpSize>(at_.lap)};
  }

  DISTMM_DEVICE void wait_filled() {
    shared_.ring.wait_filled(at_);
    if constexpr (Tile::gathered) ptx::fence_proxy_async_shared();  // cp.async precedes wgmma
  }

  // For a k-block of a stage that has landed. See block_scales.cuh.
  DISTMM_DEVICE auto factors(int k_block) const {
    using Factors = typename Shared::Scaling::template Factors<Tile>;
    return Factors(shared_.scales[at_.lap][at_.index][k_block]);
  }

  // Issues one k-block for 2 * Count columns from `col` on.
  template <bool TransposeA = false, bool TransposeB = false, int Count>
  DISTMM_DEVICE static void multiply(float (&sums)[Count], Starts from, int k_block, int col,
                                     bool add) {
    const u32 b = from.b + col * kSwizzleBytes / 16;
    DISTMM_UNROLL
    for (int slice = 0; slice < kKBlockElements<Element> / kInstructionK; ++slice) {
      ptx::wgmma<Element, TransposeA, TransposeB>(
          sums, describe<TransposeA>(from.a, k_block, slice),
          describe<TransposeB, BPanelCols>(b, k_block, slice), add || slice > 0);
    }
  }

  // Returns the stage that it leaves, to `free` once its wgmmas are done.
  DISTMM_DEVICE int advance() {
    const int stage = at_.index;
    at_.advance();
    return stage;
  }

  DISTMM_DEVICE void free(int stage) {
    if constexpr (requires { requires Shared::Scaling::present; }) {
      ptx::warp_sync();  // each lane's reads of earlier stages' scales precede the arrival
    }
    ptx::Mbarrier& freed = shared_.ring.freed[stage];
    if constexpr (Tile::cluster == 1) {
      if (ptx::lane_index() == 0) ptx::mbarrier_arrive(freed);
    } else {
      if (ptx::lane_index() < Tile::cluster) ptx::mbarrier_arrive_cluster(freed, ptx::lane_index());
    }
  }

 protected:
  // In units of 16 bytes, without the bits that name a block.
  DISTMM_DEVICE static u32 start_of(const void* panels) {
    return (ptx::shared_address(panels) & 0x3ffff) / 16;
  }

  Shared& shared_;
  int warpgroup_;
  typename decltype(Shared::ring)::Cursor at_;

 private:
  static constexpr int kInstructionK = 32 / sizeof(Element);

  // The descriptor of one instruction's share of consecutive panels.
  template <bool Transposed, int Side = kPanelSide>
  DISTMM_DEVICE static u64 describe(u32 start, int k_block, int slice) {
    constexpr u32 line_bytes = Transposed ? Side * sizeof(Element) : kSwizzleBytes;
    constexpr u32 slice_bytes = kInstructionK * (Transposed ? line_bytes : sizeof(Element));
    // Between panels, if transposed, and between groups of 8 lines.
    constexpr u32 leading_bytes = Transposed ? Side * kSwizzleBytes : 16;
    constexpr u64 stride_bytes = 8 * line_bytes;
    constexpr u64 swizzle = line_bytes == kSwizzleBytes ? 1 : 2;
    const u32 offset = (k_block * sizeof(KBlock<Tile>) + slice * slice_bytes) / 16;
    return (start + offset + (leading_bytes / 16 << 16)) | stride_bytes / 16 << 32 | swizzle << 62;
  }
};

}  // namespace distmm
