// An all-gather: each rank pushes its bytes into every peer's workspace, where they lie as in the
// gathered tensor. docs/architecture.md tells the protocol.
#pragma once

#include "comm/gather_chunks.cuh"
#include "comm/gather_packets.cuh"
#include "comm/gather_scales.cuh"

namespace distmm {

// If `Scaled`, the bytes are rows of FP8, and their block scales travel with them.
template <int Ranks, bool Scaled>
struct GatherProtocol {
  using Chunks = GatherChunks<Ranks>;
  using Packets = GatherPackets<Ranks, Scaled>;

  // On every warp, after `state.begin`: sends what peers need before they can start. If that is
  // little, the block doesn't wait for the roll call, and leaves missing blocks' part to `collect`.
  DISTMM_DEVICE static void open(const Gather& gather, BlockState& state) {
    if constexpr (ptx::kHasRedux) {
      // All but the last four: in a matmul, the warps that have nothing to do until the rows come.
      const bool unpacks = ptx::warp_index() < ptx::block_threads() / kWarpSize - 4;
      if (gather.in_packets()) return Packets::open(gather, state, unpacks);
    }
    state.open(gather.urgent_bursts, urgent_sender(gather, state));
    if (gather.urgent_bursts > state.round()) {
      state.finish_opening(gather.urgent_bursts, urgent_sender(gather, state));
    }
  }

  // On every warp, at any time after that. `start` is the block's first cycle.
  DISTMM_DEVICE static void collect(const Gather& gather, BlockState& state, u32 start) {
    // The last warp waits for the other ranks, and then starts on the copy if there is one. The
    // others can send everything without it.
    if (!state.meet(gather.call)) return state.fail();
    if (!gather.in_packets()) {
      state.finish_opening(gather.urgent_bursts, urgent_sender(gather, state));
      const bool sends = gather.all_passes > gather.urgent_passes;
      if (sends && (!state.on_last_warp() || !gather.copy)) send_paced(gather, state, start);
    }
    if ((gather.copy || gather.padded_chunks) && !finish(gather, state)) state.fail();
  }

  // On every thread: fills a block's fixed share of the copy with bytes that are NaN in every
  // dtype.
  DISTMM_DEVICE static void spoil(const Gather& gather, int block) {
    Chunk chunk;
    for (u32 turn = 0, item; nth_copied(gather, item = BlockState::item(turn, block), chunk);
         ++turn) {
      DISTMM_NO_UNROLL
      for (int at = ptx::thread_index() * 16; at < chunk.bytes; at += ptx::block_threads() * 16) {
        ptx::store_weak(gather.copy + chunk.gathered + at, {~0u, ~0u, ~0u, ~0u});
      }
    }
  }

 private:
  struct Burst {
    int pass;
    u32 first, end;
  };

  // Gives a burst of `size` chunks, of the passes from `first` to `end`.
  DISTMM_DEVICE static bool nth_burst(const Gather& gather, int first, int end, u32 size, u32 index,
                                      Burst& burst) {
    DISTMM_NO_UNROLL
    for (int i = first; i < end; ++i) {
      const Pass& pass = gather.passes[i];
      if (index < pass.bursts) {
        burst = {i, pass.first + index * size, lesser(pass.first + (index + 1) * size, pass.end)};
        return true;
      }
      index -= pass.bursts;
    }
    return false;
  }

  // Returns how many cycles the burst took to land.
  DISTMM_DEVICE static u32 send(const Gather& gather, u64 epoch, const Burst& burst) {
    const int rank = gather.call.rank;
    const int from = gather.passes[burst.pass].first_step, to = gather.passes[burst.pass].end_step;
    DISTMM_NO_UNROLL
    for (u32 i = burst.first; i < burst.end; ++i) {
      const Chunk chunk = Chunks::at(gather, rank, i);
      ChunkData data;
      data.load(gather.own + chunk.in_source, chunk.bytes);
      ChunkScales<Scaled> scales;
      scales.load_own(gather, chunk);
      DISTMM_NO_UNROLL
      for (int step = from; step < to; ++step) {
        data.store(gather.landing(Chunks::peer(gather, step), epoch) + chunk.gathered, chunk.bytes);
        scales.land(gather, Chunks::peer(gather, step), epoch, chunk);
      }
    }
    ptx::warp_sync();  // each lane's stores precede every chunk's flag
    const u32 sent = ptx::cycles();
    // Flags that one instruction releases share one fence.
    const u32 steps = to - from;
    DISTMM_NO_UNROLL
    for (u32 at = ptx::lane_index(); at < (burst.end - burst.first) * steps; at += kWarpSize) {
      const u32 nth = steps > 1 ? at / steps : at;
      const int owner = Chunks::peer(gather, from + at - nth * steps);
      const u32 flag = Chunks::at(gather, rank, burst.first + nth).flag;
      ptx::store_release_sys(Chunks::senders_flag(gather, owner, rank, flag), epoch);
    }
    ptx::warp_sync();
    return ptx::cycles() - sent;
  }

  DISTMM_DEVICE static auto urgent_sender(const Gather& gather, const BlockState& state) {
    return [&](u32 index) {
      Burst burst{};
      nth_burst(gather, 0, gather.urgent_passes, gather.urgent_burst, index, burst);
      send(gather, state.epoch, burst);
    };
  }

  // Spreads each pass's bursts evenly over its time, since stores offered faster than the link
  // drains them hold up every SM's loads. A burst that lands late puts the rest off at once, and
  // slowly widens the gaps between them.
  DISTMM_DEVICE static void send_paced(const Gather& gather, BlockState& state, u32 start) {
    constexpr int kMostCycles = 1 << 29;
    int extra = 0, lag = 0;
    bool timed = state.roll.all_present();
    Burst burst;
    while (nth_burst(gather, gather.urgent_passes, gather.all_passes, gather.paced_burst,
                     state.take(Work::first), burst)) {
      const Pass& pass = gather.passes[burst.pass];
      const float share = float(burst.first - pass.first) / (pass.end - pass.first);
      const u32 due = pass.start + u32(share * (pass.due - pass.start)) + lag;
      // A block that may have started late takes the time from its first burst.
      if (!timed) start = ptx::cycles() - due;
      timed = true;
      while (ptx::cycles() - start < due && !state.in_a_hurry()) ptx::sleep(128);
      ptx::warp_sync();
      const u32 took = send(gather, state.epoch, burst);
      // A much longer time is not the link's: another process had the GPU.
      const int late = int(lesser(took, 8 * gather.slack_cycles) - gather.slack_cycles);
      extra = greater(0, lesser(extra + late / 8, int(16 * gather.slack_cycles)));
      lag = lesser(lag + extra + greater(0, late) / 2, kMostCycles);
    }
  }

  // Gives a chunk of the copy, in the order of their arrival. Past the last, it leaves `index`
  // counting from there.
  DISTMM_DEVICE static bool nth_copied(const Gather& gather, u32& index, Chunk& chunk) {
    DISTMM_NO_UNROLL
    for (int step = 0; gather.copy && step < Ranks; ++step) {
      const int source = (gather.call.rank + step) % Ranks;
      const u32 count = Chunks::count(gather, source);
      if (index < count) {
        chunk = Chunks::at(gather, source, index);
        return true;
      }
      index -= count;
    }
    return false;
  }

  DISTMM_DEVICE static bool copy_out(const Gather& gather, BlockState& state, const Chunk& chunk) {
    const int rank = gather.call.rank;
    const bool own = chunk.source == rank;
    if (!own && !Chunks::wait(gather, state.epoch, chunk.batch, chunk.in_batch, chunk.in_batch + 1,
                              [&] { state.pause(gather.poll_cycles); })) {
      return false;
    }
    const u8* const landed = gather.landing(rank, state.epoch) + chunk.gathered;
    ChunkData data;
    data.load(own ? gather.own + chunk.in_source : landed, chunk.bytes);
    data.store(gather.copy + chunk.gathered, chunk.bytes);
    if (Scaled && gather.scales.copy) {
      ChunkScales<Scaled> scales;
      own ? scales.load_own(gather, chunk) : scales.load_landed(gather, state.epoch, chunk);
      scales.store(gather.scales.copy, chunk);
    }
    return true;
  }

  // The work that no tile waits for: the copy, and then the packets of padding.
  DISTMM_DEVICE static bool finish(const Gather& gather, BlockState& state) {
    Chunk chunk;
    u32 item;
    while (nth_copied(gather, item = state.take(Work::second), chunk)) {
      if (!copy_out(gather, state, chunk)) return false;
    }
    if constexpr (ptx::kHasRedux) {
      while (item < gather.padded_chunks) {
        if (!Packets::discard(gather, state, item)) return false;
        nth_copied(gather, item = state.take(Work::second), chunk);
      }
    }
    return true;
  }
};

// The all-gather alone. Needs no TMA.
template <int Ranks, bool Scaled>
DISTMM_DEVICE void gather_kernel(const Gather& gather) {
  using Protocol = GatherProtocol<Ranks, Scaled>;
  BlockState& state = ptx::dynamic_shared<BlockState>();
  if (!state.begin(gather.call)) return Protocol::spoil(gather, ptx::block_index());
  state.hurry();
  Protocol::open(gather, state);
  Protocol::collect(gather, state, 0);
  state.end(gather.call, [&](int block) { Protocol::spoil(gather, block); });
}

}  // namespace distmm
