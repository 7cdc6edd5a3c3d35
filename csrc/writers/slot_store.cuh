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
  // One warp's plain stores would outlast a tile of short K, so several take the cells in turns.
  static constexpr int senders = 3;
  using Local = BasicLocalStore<Element, LinearEpilogue<Element>, senders>;
  using Params = SlotStoreParams;
  static constexpr bool needs_sync = false, uses_no_descriptor = true;
  static constexpr int num_peers = 1;

  template <class Stage>
  struct CTiles : Local::template CTiles<Stage> {
    u8* slots[senders][Stage::Tile::rows];
    Pacer<Local::template StoreFor<Stage, Stage::Tile::cols>::cells> pacers[senders];

    DISTMM_DEVICE void init() {
      Local::template CTiles<Stage>::init();
      for (auto& pacer : pacers) pacer.init();
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord tile_coord, const Shape& shape,
                                          float alpha, const Params& params) {
    if (ptx::thread_index() < senders) c_tiles.pacers[ptx::thread_index()].note_tile();
    Local::write_batched(c_tma_ops, c_tiles, stage, tile_coord, shape, alpha, params.linear);
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap*, CTiles<Stage>& c_tiles, Coord tile_coord,
                                 const Shape& shape, bool last, const Params& params) {
    const int sender = ptx::warp_index() % 4 - 1;  // they follow the load warp
    if (sender == 0) Local::Epilogue::fetch(c_tiles.epilogue, tile_coord, shape, params.linear);
    u8** const slots = c_tiles.slots[sender];
    DISTMM_UNROLL
    for (int i = 0; i < Stage::Tile::rows / kWarpSize; ++i) {
      const int row = i * kWarpSize + ptx::lane_index();
      slots[row] = params.routes[lesser(tile_coord.row + row, shape.m - 1)].slot;
    }
    ptx::warp_sync();  // each lane's slots precede every lane's stores
    SlotDestination<Element> destination{slots, tile_coord.row, 0, shape.n * int{sizeof(Element)}};
    auto& pacer = c_tiles.pacers[sender];
    decltype(pacer.schedule({}, last, false)) times;
    const auto wait_turn = [&](int cell) {
      if (cell == 0) times = pacer.schedule(params.pace, last, false);
      destination.rows = cell % senders == sender ? shape.m - tile_coord.row : 0;
      times.wait_turn(cell);
    };
    c_tiles.store.send(tile_coord, destination, wait_turn, sender);
    // Only a wait for the stores shows the pacer a queue. A short tile has no time for that.
    if (params.pace.span > params.pace.slack && !last) ptx::fence_sys();
    if (ptx::lane_index() == 0) pacer.note_landing(params.pace, times);
    ptx::warp_sync();
  }
};

template <class Element>
constexpr int kStoreWarps<SlotStore<Element>> = SlotStore<Element>::senders;

}  // namespace distmm
