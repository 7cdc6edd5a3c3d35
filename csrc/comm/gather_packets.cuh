// A small all-gather, whose chunks cross the link as packets, with no fence or flag behind them.
// The receiver unpacks each into its own workspace, and flags it there for TMA's loads.
//
// A packet's low halves can't be zero, and any bits may be data. So the lowest bit of each is sent
// as one, and each lane sends one more packet with the true bits. That packet also has room for
// the lane's two block scales.
#pragma once

#include "comm/gather_chunks.cuh"
#include "comm/gather_scales.cuh"
#include "comm/packets.cuh"

namespace distmm {

// Every rank sends as many packets as the one that has most bytes, and pads its own with zeros.
template <int Ranks, bool Scaled>
class GatherPackets {
  using Chunks = GatherChunks<Ranks>;
  using Scales = ChunkScales<Scaled>;
  static constexpr int kCount = ChunkData::kCount, kStride = ChunkData::kStride;
  static_assert(2 * kCount <= 32, "one word holds a lane's true bits");

 public:
  // On every warp. Those that `unpack` wait for peers, and so must leave the barrier to others.
  DISTMM_DEVICE static void open(const Gather& gather, BlockState& state, bool unpacks) {
    const u32 chunks = gather.batches * gather.most_chunks();
    const auto sender = [&](u32 item) {
      constexpr u32 peers = greater(Ranks - 1, 1);
      send(gather, state.epoch, item / peers, 1 + item % peers);
    };
    state.open(chunks * (Ranks - 1), sender);
    if (!unpacks) return;
    state.finish_opening(chunks * (Ranks - 1), sender);
    for (u32 item; (item = state.take(Work::first)) < chunks * Ranks;) {
      const Chunk chunk = nth_received(gather, item);
      if (chunk.bytes > 0 && !unpack(gather, state, chunk)) return;
    }
  }

  // On a whole warp, at any time, for each of `gather.padded_chunks`. A chunk that is all padding
  // holds up no tile, but must still be received.
  DISTMM_DEVICE static bool discard(const Gather& gather, BlockState& state, u32 item) {
    const Chunk chunk = nth_received(gather, item);
    ChunkData data;
    Scales scales;
    return chunk.bytes > 0 || chunk.source == gather.call.rank ||
           receive(gather, state, chunk, data, scales);
  }

 private:
  DISTMM_DEVICE static Chunk nth_received(const Gather& gather, u32 item) {
    return Chunks::at(gather, item % Ranks, item / Ranks);
  }

  // This lane's first packet of a chunk, on rank `owner`.
  DISTMM_DEVICE static u8* place(const Gather& gather, u64 epoch, int owner, const Chunk& chunk) {
    const u32 offset = (chunk.flag * Ranks + chunk.source) * (kChunkBytes + kStride);
    return ptx::opaque(gather.packets[owner] + epoch % 2 * gather.packet_bytes + offset +
                       ChunkData::lane_offset());
  }

  // With the padding. It may be more than a chunk has.
  DISTMM_DEVICE static int bytes_sent(const Gather& gather, const Chunk& chunk) {
    return gather.most_bytes - (chunk.in_batch - gather.starts[chunk.source]);
  }

  DISTMM_DEVICE static void send(const Gather& gather, u64 epoch, u32 index, int step) {
    const Chunk chunk = Chunks::at(gather, gather.call.rank, index);
    ChunkData data;
    data.load(gather.own + chunk.in_source, chunk.bytes);
    Scales scales;
    scales.load_own(gather, chunk);
    u8* const to = place(gather, epoch, Chunks::peer(gather, step), chunk);
    const int bytes = bytes_sent(gather, chunk);
    u32 bits = 0;
    DISTMM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Bytes16& v = data.vectors[i];
      bits |= (v[0] & 1) << 2 * i | (v[2] & 1) << (2 * i + 1);
      if (ChunkData::within(i, bytes)) {
        send_packet(to + i * kStride, {v[0] | 1, v[1], v[2] | 1, v[3]});
      }
    }
    const u32 whole = bit_cast<u32>(scales.values[0]), split = bit_cast<u32>(scales.values[1]);
    send_packet(to + kCount * kStride, {split << 16 | 1, bits, split | 1, whole});
  }

  DISTMM_DEVICE static bool receive(const Gather& gather, BlockState& state, const Chunk& chunk,
                                    ChunkData& data, Scales& scales) {
    const u8* const from = place(gather, state.epoch, gather.call.rank, chunk);
    const int bytes = bytes_sent(gather, chunk);
    const auto awaited = [&](int i) -> Awaited {
      return {i == kCount || ChunkData::within(i, bytes), from + i * kStride, chunk.source};
    };
    Bytes16 packets[kCount + 1];
    if (!receive_packets(gather.call, state, packets, awaited, 1, [] { ptx::sleep(20); })) {
      return false;
    }
    const Bytes16& last = packets[kCount];
    const u32 zeros = ~last[1];
    scales = {bit_cast<float>(last[3]), bit_cast<float>(last[0] >> 16 | (last[2] & 0xffff0000))};
    DISTMM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Bytes16& v = packets[i];
      data.vectors[i] = {v[0] ^ (zeros >> 2 * i & 1), v[1], v[2] ^ (zeros >> (2 * i + 1) & 1),
                         v[3]};
    }
    return true;
  }

  // A chunk that fails gets no flag, so whoever waits for it fails too.
  DISTMM_DEVICE static bool unpack(const Gather& gather, BlockState& state, const Chunk& chunk) {
    const int rank = gather.call.rank;
    ChunkData data;
    Scales scales;
    if (chunk.source == rank) {
      data.load(gather.own + chunk.in_source, chunk.bytes);
      scales.load_own(gather, chunk);
    } else if (!receive(gather, state, chunk, data, scales)) {
      return false;
    }
    data.store(gather.landing(rank, state.epoch) + chunk.gathered, chunk.bytes);
    scales.land(gather, rank, state.epoch, chunk);
    ptx::warp_sync();  // each lane's stores precede the flag
    if (ptx::lane_index() == 0) {
      ptx::store_release_gpu(Chunks::unpackers_flag(gather, chunk.source, chunk.flag), state.epoch);
    }
    ptx::warp_sync();
    return true;
  }
};

}  // namespace distmm
