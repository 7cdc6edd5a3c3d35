// A reduction of a partial product that is already in memory. Needs no TMA.
#pragma once

#include "comm/reductions.cuh"

namespace distmm {

// Rows start on 16-byte boundaries and are padded to the next; batches follow without a gap.
struct Partial {
  const u8* data;
  i64 row_bytes;
  Coord extent;
};

template <class Protocol, bool Packets>
DISTMM_DEVICE void scatter_kernel(const Partial& partial, const Exchange& exchange) {
  using Wire = typename Protocol::Wire;
  constexpr int Ranks = Protocol::ranks;
  auto& state = ptx::dynamic_shared<typename Protocol::State>();
  if (!Protocol::enter(exchange, state)) return;

  Shard whole{};
  whole.extent = partial.extent;
  whole.row_bytes = partial.row_bytes;
  const Coord cells = whole.cells<Wire>();
  // A small call has warps to spare, so each of a cell's owners gets its own.
  constexpr int shares = Packets ? Ranks : 1;
  const int count = cells.batch * cells.row * cells.col * shares;
  const auto send = [&](int i) {
    // Each rank starts at another place, so that they don't all send to one owner.
    const int index = (i + count / Ranks * exchange.call.rank) % count;
    const Coord unit = BandOrder{1}.at(cells, index / shares);
    const Coord cell{unit.batch, unit.row * kCellRows, unit.col * kCellCols<Wire>};
    const u8* const from = partial.data + whole.offset(cell, sizeof(Wire));
    const auto read = [&](int row, int byte) {
      return ptx::load_once(from + row * partial.row_bytes + byte);
    };
    const int buffer = state.block.epoch % 2;
    if constexpr (Packets) {
      const Shard& shard = exchange.shards[index % shares];
      if (shard.touches<Wire>(cell)) copy_cell<Wire, send_values>(shard, buffer, cell, read);
    } else {
      for_each_owner<Wire, Ranks>(exchange.shards, cell, [&](int owner) {
        copy_cell<Wire>(exchange.shards[owner], buffer, cell, read);
      });
      ptx::warp_sync();  // each lane's stores precede every lane's flag
      if (ptx::lane_index() < Ranks) {
        Protocol::publish(exchange, ptx::lane_index(), cell, state.block.epoch);
      }
    }
  };
  state.block.open(count, send);
  state.block.finish_opening(count, send);
  state.block.hurry();
  Protocol::collect(exchange, state);
  Protocol::leave(exchange, state);
}

}  // namespace distmm
