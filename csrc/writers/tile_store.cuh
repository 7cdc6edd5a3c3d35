// The store code that the built-in writers share. The accumulator's warps round an epilogue's
// output into shared memory and go on to the next tile. The store warp then hands it, cell by cell,
// to a destination.
#pragma once

#include "gemm/pipeline.cuh"
#include "ptx/convert.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"
#include "writers/destination.cuh"

namespace distmm {

// Whether an accumulator has a faster way to store 16-bit fragments than one by one.
template <class Accumulator>
concept StoresFour = requires(Accumulator accumulator, Vector<u32, 4> words,
                              u8* (&place)(u32, u32)) { accumulator.store_four(words, place); };

// Holds one tile's output, which is `Cols` wide. That is cut into slabs, each one cell wide, which
// pass from the accumulator's warps to the store warp one by one. It may hold only `HeldCols` at a
// time, and the last slabs then wait until the first have been sent. `LineBytes` may be half a
// cell's, for a destination that only stores by TMA, with the 64-byte swizzle. Each of `Senders`
// warps calls `send` for every tile.
template <class Element, class Accumulator, int Cols, int HeldCols = Cols,
          int LineBytes = kCellBytes, int Senders = 1>
class TileStore {
 public:
  using Tile = typename Accumulator::Tile;
  static constexpr int cell_cols = LineBytes / sizeof(Element);
  static constexpr int cells_down = Tile::rows / kCellRows;
  static constexpr int slabs = Cols / cell_cols;
  static constexpr int cells = cells_down * slabs;
  static constexpr int depth = lesser(slabs, greater(2, HeldCols / cell_cols));
  static_assert(Cols % cell_cols == 0, "a tile's output is whole cells wide");

  DISTMM_DEVICE void init() {
    ring_.init(Accumulator::warps, Senders);
    for (u32& tiles : sent_) tiles = 0;
    for (u32& tiles : put_) tiles = 0;
  }

  // The first element of a cell. Cells are numbered in the order in which they are sent.
  DISTMM_DEVICE static Coord cell_at(Coord corner, int cell) {
    return {corner.batch, corner.row + cell % cells_down * kCellRows,
            corner.col + cell / cells_down * cell_cols};
  }

  // Tells one of the accumulator's warps how many tiles it has put.
  DISTMM_DEVICE u32 tiles_put() const { return put_[ptx::thread_index() / kWarpSize]; }

  // The accumulator's warps call this to round `finish(row, col, fragment)` into shared memory, for
  // each fragment of `source` (see epilogue/epilogue.cuh). It releases the accumulator.
  template <class Source, class Finish>
  DISTMM_DEVICE void put(Accumulator& accumulator, Source& source, Finish&& finish) {
    put_from<0>(accumulator, source, next_tile(put_[ptx::thread_index() / kWarpSize]), finish);
  }

  // In place of `put` and `send`, for a writer that has barriers of its own and reads the cells.
  template <class Source, class Finish>
  DISTMM_DEVICE void put_whole(Accumulator& accumulator, Source& source, Finish&& finish) {
    put_all<0>(accumulator, source, finish);
    accumulator.release();
  }
  DISTMM_DEVICE SharedCell cell(Coord corner, int cell) const {
    return {lines(cell / cells_down, cell % cells_down), cell_at(corner, cell)};
  }

  // Where a fragment of the output is held, as `Element`s. Only for a store that holds them all.
  template <int N>
  DISTMM_DEVICE const Vector<Element, N>& fragment(int row, int col) const {
    const int byte = swizzled(row, u32(col) % cell_cols * sizeof(Element));
    return *reinterpret_cast<const Vector<Element, N>*>(&slabs_[u32(col) / cell_cols][row][byte]);
  }

  // The store warp calls this for the output whose first element is `corner`. It calls
  // `wait_turn(cell)` when each cell is ready to go. It returns once shared memory has been read,
  // when lane 0's TMA stores may still be in flight.
  template <CellDestination Destination, class WaitTurn>
  DISTMM_DEVICE void send(Coord corner, const Destination& destination, WaitTurn&& wait_turn,
                          int sender = 0) {
    Cursor at = next_tile(sent_[sender]);
    DISTMM_NO_UNROLL
    for (int slab = 0; slab < slabs; ++slab, at.advance()) {
      ring_.wait_filled(at);
      ptx::fence_proxy_async_shared();  // the other warps' writes precede TMA's reads
      DISTMM_NO_UNROLL
      for (int i = 0; i < cells_down; ++i) {
        const int cell = slab * cells_down + i;
        wait_turn(cell);
        destination.store({lines(at.index, i), cell_at(corner, cell)});
      }
      ptx::warp_sync();  // every lane's plain reads precede the slab's release
      if (ptx::lane_index() == 0) {
        ptx::tma_commit();
        ptx::tma_wait_read<1>();
        if (slab > 0) ptx::mbarrier_arrive(ring_.freed[place_before(at, slab)]);
      }
    }
    if (ptx::lane_index() == 0) {
      ptx::tma_wait_read<0>();
      ptx::mbarrier_arrive(ring_.freed[place_before(at, slabs)]);
    }
    ptx::warp_sync();
  }

 private:
  using Cursor = typename Ring<depth>::Cursor;

  DISTMM_DEVICE static int swizzled(int row, int byte) {
    return LineBytes == kCellBytes ? SharedCell::swizzled(row, byte) : byte ^ (row & 6) * 8;
  }

  // Of a slab's ith cell.
  DISTMM_DEVICE const SharedCell::Line* lines(int slab, int i) const {
    return reinterpret_cast<const SharedCell::Line*>(slabs_[slab] + i * kCellRows);
  }

  // Counts a tile for this warp, and returns the place of its first slab.
  DISTMM_DEVICE static Cursor next_tile(u32& tiles) {
    const u32 before = tiles;
    ptx::warp_sync();
    if (ptx::lane_index() == 0) tiles = before + 1;
    if constexpr (depth == slabs) return {0, before % 2};
    return {int(before * slabs % depth), before * slabs / depth % 2};
  }

  DISTMM_DEVICE static int place_before(Cursor at, int slab) {
    return depth == slabs ? slab - 1 : (at.index + depth - 1) % depth;
  }

  // Rounding a run of columns before storing any lets `finish` read shared memory without
  // waiting for a store each time. More warps leave each fewer registers.
  static constexpr int kRunCols = Accumulator::warps > 8 ? 16 : 32;

  template <class Fragment>
  static Vector<u32, sizeof(Fragment) / 4> as_words(Fragment);
  static u16 as_words(Vector<e4m3, 2>);

  template <int First, class Source, class Finish>
  DISTMM_DEVICE void put_run(Accumulator& accumulator, Source& source, int slab, Finish& finish) {
    using Words = decltype(as_words(Vector<Element, Accumulator::fragment_cols>{}));
    static_assert(sizeof(Words) <= 16, "a fragment fits one unit of the swizzle");
    constexpr int count =
        Tile::rows * kRunCols / (Accumulator::warps * kWarpSize * Accumulator::fragment_cols);
    Words words[count];
    int offsets[count];
    int i = 0;
    source.template for_each_fragment<First, kRunCols>([&](int row, int col, auto fragment) {
      const int byte = (col - First / cell_cols * cell_cols) * sizeof(Element);
      words[i] = bit_cast<Words>(ptx::round_vector<Element>(finish(row, col, fragment)));
      offsets[i++] = row * LineBytes + swizzled(row, byte);
    });
    if constexpr (sizeof(Element) == 2 && StoresFour<Accumulator>) {
      DISTMM_UNROLL
      for (i = 0; i < count; i += 4) {
        const Vector<u32, 4> four{words[i][0], words[i + 1][0], words[i + 2][0], words[i + 3][0]};
        accumulator.store_four(four, [&](u32 row, u32 col) {
          const int byte = (First % cell_cols + 4 * i + col) * 2;
          return &slabs_[slab][row][swizzled(row, byte)];
        });
      }
    } else {
      DISTMM_UNROLL
      for (i = 0; i < count; ++i) {
        *reinterpret_cast<Words*>(reinterpret_cast<u8*>(slabs_[slab]) + offsets[i]) = words[i];
      }
    }
    if constexpr ((First + kRunCols) % cell_cols) {
      put_run<First + kRunCols>(accumulator, source, slab, finish);
    }
  }

  template <int Slab, class Source, class Finish>
  DISTMM_DEVICE void put_all(Accumulator& accumulator, Source& source, Finish& finish) {
    put_run<Slab * cell_cols>(accumulator, source, Slab, finish);
    if constexpr (Slab + 1 < slabs) put_all<Slab + 1>(accumulator, source, finish);
  }

  template <int Slab, class Source, class Finish>
  DISTMM_DEVICE void put_from(Accumulator& accumulator, Source& source, Cursor at, Finish& finish) {
    ring_.wait_freed(at);
    put_run<Slab * cell_cols>(accumulator, source, at.index, finish);
    if constexpr (Slab + 1 == slabs) accumulator.release();
    ptx::warp_sync();  // every lane's writes precede the arrival
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(ring_.filled[at.index]);
    if constexpr (Slab + 1 < slabs) {
      at.advance();
      put_from<Slab + 1>(accumulator, source, at, finish);
    }
  }

  alignas(1024) u8 slabs_[depth][Tile::rows][LineBytes];
  Ring<depth> ring_;
  u32 put_[Accumulator::warps];  // tiles so far, for each warp
  u32 sent_[Senders];
};

}  // namespace distmm
