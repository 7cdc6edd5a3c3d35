// A reduction through peers' slots, apart from how the partials get there and what becomes of the
// sum.
#pragma once

#include "comm/block_state.cuh"
#include "comm/norm.cuh"
#include "comm/shard.cuh"
#include "comm/slot_sum.cuh"
#include "gemm/tile_order.cuh"

namespace distmm {

struct Exchange {
  Call call;
  Shard shards[kMaxRanks];
  const u8* slots;  // rank 0's slot in this rank's workspace
  i64 slot_bytes;
  TensorSink sink;
  Coord corner;         // where this rank's box begins in the sink; it may lie before it
  BandOrder sum_order;  // of a shard's cells: about the order in which they arrive
  u32 poll_cycles;      // between looks at a flag, while the block has other work
  int most_cells;       // of any shard
  Norm norm;
};

// A source is what lands in this rank's workspace: `parts` shards, each in `slots` slots.
// A collector calls `wait` for some cells on a whole warp, and then `read`: on any of its lanes, or
// on all if the source is `in_packets`. Both return false after a fault.

// Slots that flags guard. comm/packet_exchange.cuh has the other kind.
template <int Slots>
struct Flagged {
  static constexpr int slots = Slots;
  static constexpr bool in_packets = false;
  static constexpr int loads_in_flight = 16;  // on each lane

  template <int Count>
  DISTMM_DEVICE static bool read(const Exchange&, BlockState&, int, const Vectors& from,
                                 Bytes16 (&values)[Count]) {
    load_slots<Slots>(from, values);
    return true;
  }

  // Stores a sum in a peer's slot.
  DISTMM_DEVICE static void send(void* to, const Bytes16& values) { ptx::store_weak(to, values); }
};

// Every rank's partial of this rank's shard.
template <class Wire, int Ranks>
struct Partials : Flagged<Ranks> {
  using Element = Wire;
  static constexpr int parts = 1, ranks = Ranks, patience = 1;
  static constexpr bool finished = false;
  static constexpr Work work = Work::first;

  DISTMM_DEVICE static int owner(const Exchange& exchange, int) { return exchange.call.rank; }
  DISTMM_DEVICE static const u8* data(const Exchange& exchange, int) { return exchange.slots; }
  DISTMM_DEVICE static Coord corner(const Exchange& exchange, int) { return exchange.corner; }

  template <class Pause>
  DISTMM_DEVICE static bool wait(const Exchange& exchange, u64 epoch, int owner, i64 cell,
                                 Pause&& pause) {
    const u64* flags = exchange.shards[owner].flags + cell * Ranks;
    return exchange.call.wait_for_ranks(flags + ptx::lane_index() % Ranks, epoch, pause);
  }

  template <class Pause>
  DISTMM_DEVICE static bool wait(const Exchange& exchange, u64 epoch, int owner, i64 cell,
                                 int cells, Pause&& pause) {
    const u64* flags = exchange.shards[owner].flags + cell * Ranks;
    return exchange.call.wait_for_flags<Ranks, Ranks>(flags, cells, 0, epoch, patience, pause);
  }
};

// In an all-reduce's second step, the shards that their owners have summed. They lie in a second
// set of slots and flags, after the partials'.
template <class Out, int Ranks, bool WithOwn>
struct Sums : Flagged<1> {
  using Element = Out;
  static constexpr int parts = Ranks - !WithOwn, ranks = Ranks;
  // An owner may itself be waiting. Twice the patience lets it name the culprit first.
  static constexpr int patience = 2;
  static constexpr bool finished = true;
  static constexpr Work work = Work::second;

  DISTMM_DEVICE static int owner(const Exchange& exchange, int part) {
    return (exchange.call.rank + 1 + part) % Ranks;
  }
  DISTMM_DEVICE static const u8* data(const Exchange& exchange, int owner) {
    return exchange.slots + (Ranks + owner) * exchange.slot_bytes;
  }
  DISTMM_DEVICE static Coord corner(const Exchange& exchange, int owner) {
    return exchange.shards[owner].origin;
  }

  // This rank's slot on a peer, and a cell's flags there.
  DISTMM_DEVICE static u8* slot_on(const Exchange& exchange, int peer) {
    return exchange.shards[peer].slot + Ranks * exchange.slot_bytes;
  }
  DISTMM_DEVICE static u64* flags_on(const Exchange& exchange, int peer, i64 cell) {
    return exchange.shards[peer].flags + (exchange.most_cells + cell) * Ranks;
  }

  template <class Pause>
  DISTMM_DEVICE static bool wait(const Exchange& exchange, u64 epoch, int owner, i64 cell,
                                 int cells, Pause&& pause) {
    const u64* flags = flags_on(exchange, exchange.call.rank, cell);
    return exchange.call.wait_for_flags<Ranks, 1>(flags, cells, owner, epoch, patience, pause);
  }

  template <class Pause>
  DISTMM_DEVICE static bool wait(const Exchange& exchange, u64 epoch, int owner, i64 cell,
                                 Pause&& pause) {
    return wait(exchange, epoch, owner, cell, 1, pause);
  }
};

// A collector makes the result from a source. It has:
//
//   Scratch                            Its shared memory.
//   collect(exchange, state)           On any warps, at any time. Returns false after a fault.
//   finish(exchange, state, scratch)   On every thread, after its `collect`.
//   spoil(exchange, block)             On every thread: fills that block's fixed share with NaN.
template <class WireType, int Ranks, class Collector>
struct ExchangeProtocol {
  using Wire = WireType;
  static constexpr int ranks = Ranks;

  struct State {
    BlockState block;
    typename Collector::Scratch scratch;
  };

  // On every thread, first. Returns false if an earlier launch failed.
  DISTMM_DEVICE static bool enter(const Exchange& exchange, State& state,
                                  ClusterPlace cluster = {}) {
    if (state.block.begin(exchange.call, cluster)) return true;
    skip(exchange);
    return false;
  }

  // On every thread, in place of all else, if one did.
  DISTMM_DEVICE static void skip(const Exchange& exchange) {
    Collector::spoil(exchange, ptx::block_index());
  }

  // Tells `owner`, if the cell touches its shard, that this rank's partial has landed. The release
  // covers the writes that precede it in this thread or through a barrier.
  DISTMM_DEVICE static void publish(const Exchange& exchange, int owner, Coord cell, u64 epoch) {
    const Shard& shard = exchange.shards[owner];
    if (!shard.touches<Wire>(cell)) return;
    ptx::store_release_sys(shard.flags + shard.cell_index<Wire>(cell) * Ranks + exchange.call.rank,
                           epoch);
  }

  // On every warp, at any time. `more` is for the collector.
  template <class... More>
  DISTMM_DEVICE static void collect(const Exchange& exchange, State& state, const More&... more) {
    BlockState& block = state.block;
    if (!block.meet(exchange.call) || !Collector::collect(exchange, block, more...)) block.fail();
  }

  // On every thread, last.
  DISTMM_DEVICE static void leave(const Exchange& exchange, State& state) {
    Collector::finish(exchange, state.block, state.scratch);
    state.block.end(exchange.call, [&](int block) { Collector::spoil(exchange, block); });
  }
};

// An all-reduce in two steps: `First` sums this rank's shard and sends it to all, and `Second`
// collects those sums.
template <class First, class Second>
struct TwoSteps {
  using Scratch = typename Second::Scratch;

  // The last warp starts on the second step at once, so that both hide behind the arithmetic. The
  // others take all of the first, so no rank's first step waits for a second.
  DISTMM_DEVICE static bool collect(const Exchange& exchange, BlockState& state) {
    return (state.on_last_warp() || First::collect(exchange, state)) &&
           Second::collect(exchange, state);
  }

  DISTMM_DEVICE static void finish(const Exchange& exchange, BlockState& state, Scratch& scratch) {
    Second::finish(exchange, state, scratch);
  }

  DISTMM_DEVICE static void spoil(const Exchange& exchange, int block) {
    First::spoil(exchange, block);
    Second::spoil(exchange, block);
  }
};

}  // namespace distmm
