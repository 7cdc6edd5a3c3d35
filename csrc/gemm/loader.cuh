// How operands reach shared memory: the policy, and its default.
#pragma once

#include "gemm/scale.cuh"
#include "gemm/tile.cuh"
#include "ptx/tma.cuh"

namespace distmm {

// A *k-block* is 128 bytes of K. Operands sit in shared memory as panels: 64 of M or N by one
// k-block, swizzled. Either dimension may be the contiguous one.
constexpr int kPanelSide = 64;
constexpr int kPanelBytes = kPanelSide * kSwizzleBytes;

template <class Element>
constexpr int kKBlockElements = kSwizzleBytes / sizeof(Element);

// How many k-blocks make one stage of the pipeline. A small tile's k-block takes less time than the
// hand-over of a stage.
template <class Tile>
constexpr int kStageKBlocks = Tile::rows * Tile::cols <= 128 * 64 ? 2 : 1;

// One k-block for one tile.
template <class Tile>
struct alignas(1024) KBlock {
  u8 a[Tile::rows / kPanelSide][kPanelBytes];
  u8 b[Tile::cols / kPanelSide][kPanelBytes];
};

// How an operand lies in memory. With K contiguous its map's box is all that a block loads in a
// k-block; else it is one panel. TMA is slow at filling in rows that don't exist, so where an
// operand has fewer than a tile, so has its box.
struct OperandLayout {
  int transposed;  // M or N is contiguous, not K
  int batched;     // else one matrix serves every batch
  int lines;       // of 128 bytes, that a block loads in a k-block
};

// Where one operand of one tile is read from.
struct OperandSource {
  const ptx::TensorMap& map;
  const OperandLayout& layout;
  int batch;
  int first;           // the tile's first row or column, as the map counts them
  const Scale& scale;  // only for 8-bit operands

  DISTMM_DEVICE OperandSource with(const OperandLayout& other) const {
    return {map, other, batch, first, scale};
  }

  // How many lines of 128 bytes come in a k-block, to a block that loads so many panels.
  template <int Panels>
  DISTMM_DEVICE int lines() const {
    return layout.lines;
  }

  // Those of one of the tile's rows or columns. See gemm/scale.cuh.
  template <class T, int Lines = 1>
  DISTMM_DEVICE ScaleRun<T> scales(int line) const {
    return scale.of<T, Lines>(batch, first + line);
  }

  // Starts the boxes of a k-block's first `Panels` panels on their way to L2.
  template <int Panels = 1>
  DISTMM_DEVICE void prefetch(int k) const {
    const int z = layout.batched ? batch : 0;
    ptx::tma_prefetch(map, layout.transposed ? first : k, layout.transposed ? k : first, z);
    DISTMM_UNROLL
    for (int i = 1; i < Panels && layout.transposed; ++i) {
      ptx::tma_prefetch(map, first + i * kPanelSide, k, z);
    }
  }

  // Calls `copy(panel, map, x, y, z)` for each box in one k-block for `Panels` panels, from panel
  // `skip` of the tile on.
  template <int Panels, class Copy>
  DISTMM_DEVICE void for_each_box(u8 (*panels)[kPanelBytes], int skip, int k, Copy&& copy) const {
    const OperandSource rest{map, layout, batch, first + skip * kPanelSide, scale};
    rest.for_each_box_of<Panels * kPanelSide, kPanelSide>(reinterpret_cast<u8*>(panels), k, copy);
  }

  // The same for the tile's first `Lines` rows or columns, in panels of `Side`.
  template <int Lines, int Side, class Copy>
  DISTMM_DEVICE void for_each_box_of(u8* to, int k, Copy&& copy) const {
    const int z = layout.batched ? batch : 0;
    if (layout.transposed) {
      DISTMM_UNROLL
      for (int i = 0; i < Lines; i += Side) copy(to + i * kSwizzleBytes, map, first + i, k, z);
    } else {
      copy(to, map, k, first, z);
    }
  }
};

// Either may be any type with the members of an OperandSource.
template <class A = OperandSource, class B = OperandSource>
struct TileSource {
  A a;
  B b;
};

// A loader is a kernel parameter. One thread calls `prefetch` once. All lanes of the load warp call
// `begin_tile` for each tile, with the writer's state; it may wait for the tile's operands.
// A loader may also have `source(tile)`, which says what to prefetch without that state or a wait.
// If `begin_tile` takes a fourth argument, `load_b`, it may call `load_b(source)` once before it
// waits for a. That fills any idle stages with b.
// For 8-bit operands, `scale_source(tile)` gives the scales that don't change along K. It can't
// wait.
// `b_panel_cols` is optional, for a `b` with N contiguous that comes in panels of 32, with the
// 64-byte swizzle.
// `spare()` is optional too. The two spare warps call it, if the writer waits for no peer.
// For a gathered tile, the gather warps call `gatherer(tile, shape, k_range)`, which may wait. They
// then call its `gather(k_block, scales, k)` for each k-block, which fills one operand by cp.async.
template <class T, class CTiles, class Params>
concept OperandLoader =
    requires(const T loader, Coord tile, CTiles& c_tiles, const Params& params) {
      loader.prefetch();
      OperandLayout{loader.begin_tile(tile, c_tiles, params).a.layout};
      OperandLayout{loader.begin_tile(tile, c_tiles, params).b.layout};
      bool{loader.a_transposed()};
      bool{loader.b_transposed()};
    };

template <class Loader>
constexpr int kBPanelCols = kPanelSide;
template <class Loader>
  requires requires { Loader::b_panel_cols; }
constexpr int kBPanelCols<Loader> = Loader::b_panel_cols;

// Loads from two tensors on this GPU.
struct TensorLoader {
  ptx::TensorMap a_map, b_map;
  // For the tiles that start at `edge_row` or `edge_col`: boxes that end where the operand does.
  ptx::TensorMap a_edge_map, b_edge_map;
  OperandLayout a, b, a_edge, b_edge;
  int edge_row, edge_col;  // or -1
  Scale scale_a, scale_b;

  DISTMM_DEVICE bool a_transposed() const { return a.transposed; }
  DISTMM_DEVICE bool b_transposed() const { return b.transposed; }

  DISTMM_DEVICE void prefetch() const {
    ptx::tma_prefetch_map(a_map);
    ptx::tma_prefetch_map(b_map);
  }

  DISTMM_DEVICE TileSource<> source(Coord tile) const {
    const bool low = tile.row == edge_row, far = tile.col == edge_col;
    return {{low ? a_edge_map : a_map, low ? a_edge : a, tile.batch, tile.row, scale_a},
            {far ? b_edge_map : b_map, far ? b_edge : b, tile.batch, tile.col, scale_b}};
  }
  DISTMM_DEVICE TileSource<> scale_source(Coord tile) const { return source(tile); }

  template <class CTiles, class Params>
  DISTMM_DEVICE TileSource<> begin_tile(Coord tile, CTiles&, const Params&) const {
    return source(tile);
  }
};

}  // namespace distmm
