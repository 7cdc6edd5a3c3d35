// How operands reach shared memory: the policy, and its default.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/tma.cuh"

namespace distmm {

// Operands sit in shared memory as panels: 64 of M or N by one step of K, swizzled. Either
// dimension may be the contiguous one.
constexpr int kPanelSide = 64;
constexpr int kPanelBytes = kPanelSide * kSwizzleBytes;

template <class Element>
constexpr int kStepElements = kSwizzleBytes / sizeof(Element);

// How many steps of K make one stage of the pipeline. A small tile's step is shorter than the
// hand-over of a stage.
template <class Tile>
constexpr int kStageSteps = Tile::rows * Tile::cols <= 128 * 64 ? 2 : 1;

// One step of K for one tile.
template <class Tile>
struct alignas(1024) OperandStep {
  u8 a[Tile::rows / kPanelSide][kPanelBytes];
  u8 b[Tile::cols / kPanelSide][kPanelBytes];
};

// A loader is a kernel parameter. One thread calls `prefetch` once, then for each tile
// `begin_tile`, which may wait for the tile's operands, and `load` for each step of K. The loads of
// a cluster's blocks must together bring `step_bytes` to each block's `landed` barrier.
template <class T, class Element, class Tile>
concept OperandLoader =
    requires(const T loader, OperandStep<Tile>& to, ptx::Mbarrier& landed, Coord tile, int k) {
      loader.prefetch();
      loader.begin_tile(tile);
      loader.template load<Element>(to, landed, tile, k);
      u32{loader.template step_bytes<Tile>()};
      bool{loader.a_transposed()};
      bool{loader.b_transposed()};
    };

// Loads from two tensors on this GPU. The blocks of a cluster each fetch a share of b for all.
struct TensorLoader {
  struct Layout {
    int transposed;  // M or N is contiguous, not K
    int batched;     // else one matrix serves every batch
    int lines;       // of 128 bytes, that a block loads in a step
  };

  // With K contiguous a map's box is all that a block loads in a step; else it is one panel. TMA is
  // slow at filling in rows that don't exist, so where a has fewer than a tile, so has its box.
  ptx::TensorMap a_map, b_map;
  Layout a, b;

  DISTMM_DEVICE bool a_transposed() const { return a.transposed; }
  DISTMM_DEVICE bool b_transposed() const { return b.transposed; }

  DISTMM_DEVICE void prefetch() const {
    ptx::tma_prefetch_map(a_map);
    ptx::tma_prefetch_map(b_map);
  }

  template <class Tile>
  DISTMM_DEVICE u32 step_bytes() const {
    return (a.lines + b.lines * Tile::cluster) * kSwizzleBytes;
  }

  DISTMM_DEVICE void begin_tile(Coord) const {}

  template <class Element, class Tile>
  DISTMM_DEVICE void load(OperandStep<Tile>& to, ptx::Mbarrier& landed, Coord tile,
                          int step) const {
    constexpr int share = Tile::cols / kPanelSide / Tile::cluster;
    static_assert(share >= 1, "each block of a cluster loads whole panels of b");
    const int first = ptx::block_index() % Tile::cluster * share;
    const int k = step * kStepElements<Element>;
    load_panels<Tile::rows / kPanelSide, 1>(to.a, a_map, a, landed, tile.batch, tile.row, k);
    load_panels<share, Tile::cluster>(to.b + first, b_map, b, landed, tile.batch,
                                      tile.col + first * kPanelSide, k);
  }

 private:
  template <int Panels, int Blocks>
  DISTMM_DEVICE static void load_panels(u8 (*panels)[kPanelBytes], const ptx::TensorMap& map,
                                        Layout layout, ptx::Mbarrier& landed, int batch, int side,
                                        int k) {
    const int z = layout.batched ? batch : 0;
    const auto copy = [&](void* panel, int x, int y) {
      if constexpr (Blocks == 1) {
        ptx::tma_load(panel, map, landed, x, y, z);
      } else {
        ptx::tma_load_multicast(panel, map, landed, x, y, z, (1 << Blocks) - 1);
      }
    };
    if (layout.transposed) {
      DISTMM_UNROLL
      for (int i = 0; i < Panels; ++i) copy(panels[i], side + i * kPanelSide, k);
    } else {
      copy(panels[0], k, side);
    }
  }
};

}  // namespace distmm
