// The public interface for a writer of `matmul_reduce_scatter`: the peers' memory, the flags, and
// the bounded waits. docs/writers.md is the guide, and writers/reduce_scatter.cuh the smallest
// example. Users' writers rely on the public members of PeerWriter and of the classes in it.
#pragma once

#include "comm/reductions.cuh"
#include "comm/tile_orders.cuh"
#include "comm/tile_sender.cuh"
#include "writers/output_writer.cuh"
#include "writers/peer_destination.cuh"
#include "writers/tile_store.cuh"

namespace distmm {

struct PeerParams {
  Exchange exchange;
  Pace pace;
};

namespace detail {

// The protocol, for partials that travel as `Wire`.
template <class Protocol, class Wire>
struct OnWire {
  static_assert(
      requires { Protocol::ranks; },
      "writer: derives from PeerWriter, so only matmul_reduce_scatter takes it");
  using type = Protocol;
};
template <class Asked, class Out, int Ranks, class Wire>
  requires(!is_same<Wire, void>)
struct OnWire<SumOfShard<Asked, float, Out, Ranks>, Wire> {
  using type = SumOfShard<Wire, float, Out, Ranks>;
};

template <class T>
constexpr int kBytesOf = sizeof(T);
template <>
inline constexpr int kBytesOf<void> = 0;

}  // namespace detail

// The base of such a writer. It takes the epoch, answers the roll call, passes the barrier that
// compares the ranks' calls, and fills the result with NaN after a fault.
//
// `Reduction` is the type that distmm gives the writer's template. Partials travel in cells of
// `WireType`, by default the call's wire_dtype. An `Extra` may travel with each cell.
template <class Reduction, class WireType = void, class Extra = void>
class PeerWriter {
  using Protocol = typename detail::OnWire<Reduction, WireType>::type;

 public:
  static constexpr bool needs_sync = true;
  static constexpr int num_peers = Protocol::ranks;
  using Wire = typename Protocol::Wire;
  static constexpr int cell_rows = kCellRows, cell_cols = kCellCols<Wire>;
  static_assert(is_same<Wire, e4m3> || is_same<Wire, bf16> || is_same<Wire, fp16> ||
                    is_same<Wire, float>,
                "writer: must give PeerWriter a wire type of e4m3, bf16, fp16 or float");
  static constexpr int extra_bytes = detail::kBytesOf<Extra>;

  using Params = PeerParams;

  template <class Stage>
  class Sender;

  template <class Stage>
  class CTiles {
   public:
    DISTMM_DEVICE void init() {
      store_.init();
      pacer_.init();
    }

   private:
    friend PeerWriter;
    friend Sender<Stage>;
    using Store = TileStore<Wire, Stage, Stage::Tile::cols>;

    Store store_;
    Pacer<Store::cells> pacer_;
    typename Protocol::State state_;
  };

  DISTMM_DEVICE static int rank(const Params& params) { return params.exchange.call.rank; }

  // In `write_batched`: rounds `map(row, col, fragment)` into the tile's cells in shared memory,
  // and releases the accumulator.
  template <class Stage, class Map>
  DISTMM_DEVICE static void put(CTiles<Stage>& c_tiles, Stage& stage, Map&& map) {
    if (ptx::thread_index() == 0) c_tiles.pacer_.note_tile();
    c_tiles.store_.put(stage, stage, map);
  }

  // `send` makes one for its tile, and calls `store` and then `flag`, on all lanes.
  template <class Stage>
  class Sender {
    using Store = typename CTiles<Stage>::Store;

   public:
    DISTMM_DEVICE Sender(CTiles<Stage>& c_tiles, Coord tile_coord, bool last, const Params& params)
        : store_(c_tiles.store_),
          exchange_(params.exchange),
          tile_(tile_coord),
          protocol_(c_tiles.pacer_, params.pace, c_tiles.state_.block, last) {}

    // Stores each cell in this rank's slot on each of its owners, as `put` finishes it.
    DISTMM_DEVICE void store(const ptx::TensorMap* c_tma_ops) { store_to(owners(c_tma_ops)); }

    // The same, and calls `fill(row, col, extra)` for each cell and owner. The cell starts at that
    // place in the tile, and `extra` is in the owner's memory. What `map` wrote to shared memory
    // for the cell's fragments precedes `fill`, which precedes `map` for that cell of the next
    // tile.
    template <class Fill>
    DISTMM_DEVICE void store(const ptx::TensorMap* c_tma_ops, Fill&& fill) {
      store_to(WithExtras<Fill>{owners(c_tma_ops), *this, fill});
    }

    // Tells the owners that the cells and their extras have landed.
    DISTMM_DEVICE void flag() {
      protocol_.publish(exchange_, [&](int cell) { return Store::cell_at(tile_, cell); });
    }

   private:
    using Owners = PeerDestination<Wire, num_peers>;

    template <class Fill>
    struct WithExtras {
      Owners owners;
      const Sender& sender;
      Fill& fill;

      DISTMM_DEVICE void store(const SharedCell& cell) const {
        owners.store(cell);
        for_each_owner<Wire, num_peers>(owners.shards, cell.at, [&](int owner) {
          const Shard& shard = owners.shards[owner];
          const i64 offset =
              extra_offset(sender.exchange_, owners.buffer, shard.cell_index<Wire>(cell.at));
          fill(cell.at.row - sender.tile_.row, cell.at.col - sender.tile_.col,
               *reinterpret_cast<Extra*>(shard.slot + offset));
        });
      }
    };

    DISTMM_DEVICE Owners owners(const ptx::TensorMap* c_tma_ops) const {
      return {c_tma_ops, exchange_.shards, protocol_.buffer()};
    }

    template <class Destination>
    DISTMM_DEVICE void store_to(const Destination& destination) {
      store_.send(tile_, destination, [&](int cell) { protocol_.wait_turn(cell); });
    }

    Store& store_;
    const Exchange& exchange_;
    Coord tile_;
    TileSender<Protocol, Store::cells> protocol_;
  };

  // What every rank has sent here for `size` neighbours in one row.
  class Arrival {
   public:
    static constexpr int size = sizeof(Bytes16) / sizeof(Wire);
    Coord at;  // the first one's place in the product

    DISTMM_DEVICE Vector<float, size> values(int rank) const {
      return ptx::widen_vector<float, Wire>(slots_[rank]);
    }
    DISTMM_DEVICE const auto& extra(int rank) const {
      return *reinterpret_cast<const Extra*>(extra_ + rank * slot_bytes_);
    }

   private:
    friend PeerWriter;
    const Bytes16* slots_;
    const u8* extra_;
    i64 slot_bytes_;
  };

  // In `collect`: waits for each cell of this rank's shard, within the group's timeout, and writes
  // the sum of the ranks' values to the result, averaged and with the bias as the call asks.
  template <class Stage>
  DISTMM_DEVICE static void receive(CTiles<Stage>& c_tiles, const Params& params) {
    c_tiles.state_.block.hurry_if_store_warp();
    Protocol::collect(params.exchange, c_tiles.state_);
  }

  // The same with `sum(arrival)`, a Vector<float, Arrival::size>, in place of that sum.
  template <class Stage, class Sum>
  DISTMM_DEVICE static void receive(CTiles<Stage>& c_tiles, const Params& params, Sum&& sum) {
    const Exchange& exchange = params.exchange;
    const Coord origin = exchange.shards[rank(params)].origin;
    c_tiles.state_.block.hurry_if_store_warp();
    Protocol::collect(
        exchange, c_tiles.state_, [&](int buffer, int cell, Coord at, const Bytes16* slots) {
          Arrival arrival;
          arrival.at = {origin.batch + at.batch, origin.row + at.row, origin.col + at.col};
          arrival.slots_ = slots;
          arrival.extra_ = exchange.slots + extra_offset(exchange, buffer, cell);
          arrival.slot_bytes_ = exchange.slot_bytes;
          return sum(arrival);
        });
  }

  // The kernel calls the rest.

  template <class Stage>
  DISTMM_DEVICE static RollCall& roll_call(CTiles<Stage>& c_tiles) {
    return c_tiles.state_.block.roll;
  }

  template <class Stage>
  DISTMM_DEVICE static bool enter(CTiles<Stage>& c_tiles, const Params& params) {
    return Protocol::enter(params.exchange, c_tiles.state_, Stage::Tile::cluster_place());
  }

  template <class Stage>
  DISTMM_DEVICE static void leave(CTiles<Stage>& c_tiles, const Params& params) {
    Protocol::leave(params.exchange, c_tiles.state_);
  }

 private:
  // From the start of a slot in the first buffer. The extras end each slot, in their flags' order.
  DISTMM_DEVICE static i64 extra_offset(const Exchange& exchange, int buffer, i64 cell) {
    return buffer * exchange.shards[0].buffer_bytes + exchange.slot_bytes -
           (exchange.most_cells - cell) * extra_bytes;
  }
};

}  // namespace distmm
