// Writes each row of an expert's output to the slot that its route names, which may be on another
// GPU. The barrier of a later launch tells that GPU; see experts/combine.cuh.
#pragma once

#include "comm/pacer.cuh"
#include "experts/routes.cuh"
#include "writers/local_store.cuh"

namespace distmm {

// See writers/destination.cuh. A slot has room for whole vectors.
template <class Element>
struct SlotDestination {
  u8* const* slots;  // in shared memory, for each of the tile's rows
  int first_row, rows, row_bytes;

  DISTMM_DEVICE void store(const SharedCell& cell) const {
    constexpr int kInFlight = 4;
    const int top = cell.at.row - first_row, count = lesser(kCellRows, rows - top);
    const int byte = u32(ptx::lane_index()) % 8 * 16, at = cell.at.col * sizeof(Element) + byte;
    if (at >= row_bytes) return;
    DISTMM_NO_UNROLL
    for (int first = u32(ptx::lane_index()) / 8; first < count; first += 4 * kInFlight) {
      Bytes16 values[kInFlight];
      u8* to[kInFlight];
      DISTMM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        values[i] = cell.read(first + 4 * i, byte);
        to[i] = slots[top + first + 4 * i];
      }
      DISTMM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + 4 * i < count) ptx::store_weak(to[i] + at, values[i]);
      }
    }
  }
};

struct SlotStoreParams {
  LinearEpilogueParams linear;
  const Route* routes;
  Pace pace;
};

template <class Element>
struct SlotStore {
  using Local = LocalStore<Element>;
  using Params = SlotStoreParams;
  static constexpr bool needs_sync = false, uses_no_descriptor = true;
  static constexpr int num_peers = 1;

  template <class Stage>
  struct CTiles : Local::template CTiles<Stage> {
    u8* slots[Stage::Tile::rows];
    Pacer<Local::template StoreFor<Stage, Stage::Tile::cols>::cells> pacer;

    DISTMM_DEVICE void init() {
      Local::template CTiles<Stage>::init();
      pacer.init();
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord tile_coord, const Shape& shape,
                                          float alpha, const Params& params) {
    if (ptx::thread_index() == 0) c_tiles.pacer.note_tile();
    Local::write_batched(c_tma_ops, c_tiles, stage, tile_coord, shape, alpha, params.linear);
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap*, CTiles<Stage>& c_tiles, Coord tile_coord,
                                 const Shape& shape, bool last, const Params& params) {
    Local::Epilogue::fetch(c_tiles.epilogue, tile_coord, shape, params.linear);
    DISTMM_UNROLL
    for (int i = 0; i < Stage::Tile::rows / kWarpSize; ++i) {
      const int row = i * kWarpSize + ptx::lane_index();
      c_tiles.slots[row] = params.routes[lesser(tile_coord.row + row, shape.m - 1)].slot;
    }
    ptx::warp_sync();  // each lane's slots precede every lane's stores
    const SlotDestination<Element> destination{
        c_tiles.slots, tile_coord.row, shape.m - tile_coord.row, shape.n * int{sizeof(Element)}};
    typename decltype(c_tiles.pacer)::Schedule times;
    c_tiles.store.send(tile_coord, destination, [&](int cell) {
      if (cell == 0) times = c_tiles.pacer.schedule(params.pace, last, false);
      times.wait_turn(cell);
    });
    if (ptx::lane_index() == 0) c_tiles.pacer.note_landing(params.pace, times);
    ptx::warp_sync();
  }
};

}  // namespace distmm
