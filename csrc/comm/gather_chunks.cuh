// What both of an all-gather's protocols share: its chunks, and the wait for their flags.
#pragma once

#include "comm/block_state.cuh"
#include "gemm/scale.cuh"
#include "ptx/collective.cuh"

namespace distmm {

// A rank's bytes travel in chunks, each with a flag.
constexpr int kChunkBytes = 8192;

// Reads a range of this rank's chunks once, and sends them in each of a range of steps.
struct Pass {
  int first_step, end_step;
  u32 first, end;
  u32 start, due;  // in cycles from the block's first
  u32 bursts;
};

struct Chunk {
  int source, batch, bytes;
  u32 flag;                           // counts the source's flags
  i64 in_batch, gathered, in_source;  // offsets
};

// The block scales of FP8 rows, which are then whole k-blocks. Gathered, they are contiguous.
struct GatherScales {
  Scale own;
  float* copy;                 // null, or where the caller wants them; only with a copy of the rows
  float* landings[kMaxRanks];  // on each rank, in the first buffer of its workspace
  u32 k_blocks;
};

// In each of `batches` batches, rank r has the bytes from starts[r] to starts[r + 1]. All are
// multiples of 16.
struct Gather {
  const u8* own;  // this rank's batches, with no gaps
  u8* copy;       // null, or where the caller wants the gathered tensor
  i64 buffer_bytes;
  i64 packet_bytes;  // of each buffer of packets; zero if the chunks go with flags
  i64 most_bytes;    // of any rank, in each batch
  int batches;
  int urgent_passes, all_passes;  // the urgent ones come first, and are not timed
  u32 urgent_bursts;              // in all those passes
  u32 padded_chunks;              // of all ranks, in packets; zero unless some are all padding
  u32 poll_cycles;
  // A warp sends this many chunks, and then waits for them to land.
  int urgent_burst, paced_burst;
  u32 slack_cycles;  // a paced burst that takes longer than this to land has met a queue
  i64 starts[kMaxRanks + 1];
  u8* landings[kMaxRanks];  // on each rank, in the first buffer of its workspace
  u8* packets[kMaxRanks];   // on each rank, in the first buffer of its packets
  u64* flags[kMaxRanks];    // on each rank: one for each chunk and source rank
  Pass passes[2 * kMaxRanks];
  GatherScales scales;
  Call call;

  DISTMM_DEVICE bool in_packets() const { return packet_bytes != 0; }
  // In each batch, of the rank that has most.
  DISTMM_DEVICE u32 most_chunks() const { return u64(most_bytes + kChunkBytes - 1) / kChunkBytes; }
  DISTMM_DEVICE u8* landing(int rank, u64 epoch) const {
    return landings[rank] + epoch % 2 * buffer_bytes;
  }
};

// On a whole warp, after loops in which its lanes may part. A barrier of its own tells the compiler
// that they are together again, which keeps the matmul's loops in uniform registers. A user's
// writer may use every named barrier, so its kernel does without.
DISTMM_DEVICE void regroup() {
  ptx::warp_sync();
#ifndef DISTMM_WRITER_HAS_BARRIERS
  ptx::named_barrier_sync(15 - u32(ptx::warp_index()) % 15, 1);
#endif
}

// A chunk, in a warp's registers.
struct ChunkData {
  static constexpr int kStride = kWarpSize * sizeof(Bytes16), kCount = kChunkBytes / kStride;

  Bytes16 vectors[kCount]{};

  DISTMM_DEVICE static int lane_offset() { return ptx::lane_index() * sizeof(Bytes16); }
  // Whether this lane's ith vector lies within so many bytes.
  DISTMM_DEVICE static bool within(int i, int bytes) { return i * kStride < bytes - lane_offset(); }

  DISTMM_DEVICE void load(const u8* from, int bytes) {
    from = ptx::opaque(from + lane_offset());
    DISTMM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (within(i, bytes)) vectors[i] = ptx::load_once(from + i * kStride);
    }
  }

  DISTMM_DEVICE void store(u8* to, int bytes) const {
    to = ptx::opaque(to + lane_offset());
    DISTMM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (within(i, bytes)) ptx::store_weak(to + i * kStride, vectors[i]);
    }
  }
};

template <int Ranks>
struct GatherChunks {
  // Step s sends to the rank s before this one.
  DISTMM_DEVICE static int peer(const Gather& gather, int step) {
    return u32(gather.call.rank + Ranks - step) % Ranks;
  }

  // In all batches.
  DISTMM_DEVICE static u32 count(const Gather& gather, int source) {
    const u64 size = gather.starts[source + 1] - gather.starts[source];
    return gather.batches * u32((size + kChunkBytes - 1) / kChunkBytes);
  }

  // A source's chunks go in the order of their rows, through all batches. One that lies past the
  // source's end has no bytes.
  DISTMM_DEVICE static Chunk at(const Gather& gather, int source, u32 index) {
    const i64 start = gather.starts[source], size = gather.starts[source + 1] - start;
    u32 batch = 0;
    if (gather.batches > 1) [[unlikely]] {
      batch = index % gather.batches;
      index /= gather.batches;
    }
    const i64 at = i64{index} * kChunkBytes;
    return {source,
            int(batch),
            int(lesser<i64>(kChunkBytes, size - at)),
            batch * gather.most_chunks() + index,
            start + at,
            batch * gather.starts[Ranks] + start + at,
            batch * size + at};
  }

  // The flag that a source sets on rank `owner`.
  DISTMM_DEVICE static u64* senders_flag(const Gather& gather, int owner, int source, u32 flag) {
    return gather.flags[owner] + i64{flag} * Ranks + source;
  }

  // The flag that this rank sets for itself, having unpacked a chunk. Flag i is only ever written
  // by rank i mod Ranks, so no peer that is a call ahead can set it.
  DISTMM_DEVICE static u64* unpackers_flag(const Gather& gather, int source, u32 flag) {
    return gather.flags[gather.call.rank] + (i64{flag} * Ranks + source) * Ranks + gather.call.rank;
  }

  // On a whole warp: waits for the bytes from `begin` to `end` of a batch, of which there may be
  // none. The lanes are shared among the sources, so that one look takes in all of them.
  template <class Pause>
  DISTMM_DEVICE static bool wait(const Gather& gather, u64 epoch, int batch, i64 begin, i64 end,
                                 Pause&& pause) {
    int lowest = 0, sources = 1;
    DISTMM_UNROLL
    for (int r = 1; r < Ranks; ++r) {
      lowest += gather.starts[r] <= begin;
      sources += begin < gather.starts[r] && gather.starts[r] < end;
    }
    const int shift = (sources > 1) + (sources > 2) + (sources > 4), lanes = kWarpSize >> shift;
    const int nth = ptx::lane_index() & ((1 << shift) - 1);
    const int source = lesser(lowest + nth, Ranks - 1);
    const i64 start = gather.starts[source];
    const i64 from = greater(begin, start), to = lesser(end, gather.starts[source + 1]);
    const u32 first = u64(from - start) / kChunkBytes + (ptx::lane_index() >> shift);
    // This lane looks at every `lanes`th of the next `left` flags.
    int left = nth < sources && from < to ? int(u64(to - 1 - start) / kChunkBytes + 1 - first) : 0;
    const u32 index = batch * gather.most_chunks() + first;
    const u64* flag = gather.in_packets() ? unpackers_flag(gather, source, index)
                                          : senders_flag(gather, gather.call.rank, source, index);
    const int stride = lanes * (gather.in_packets() ? Ranks * Ranks : Ranks);

    constexpr int kLoads = 8;  // in flight on each lane
    const auto missing = [&]() -> u32 {
      DISTMM_NO_UNROLL
      for (; ptx::warp_ballot(left > 0); left -= kLoads * lanes, flag += kLoads * stride) {
        bool late = false;
        DISTMM_UNROLL
        for (int i = 0; i < kLoads; ++i) {
          late |= (i * lanes < left ? ptx::load_relaxed_sys(flag + i * stride) : epoch) < epoch;
        }
        u32 set = ptx::warp_ballot(late);
        if (set == 0) continue;
        DISTMM_UNROLL
        for (int fold = 4; fold >= 0; --fold) set |= fold >= shift ? set >> (1 << fold) : 0;
        return (set & ((1 << sources) - 1)) << lowest;
      }
      return 0;
    };
    // An unpacker that is held up gives up sooner, and knows which rank it lacks.
    if (!gather.call.wait(missing, epoch, 1 + gather.in_packets(), pause)) return false;
    ptx::fence_acquire_sys();  // the flags precede this lane's reads
    ptx::warp_sync();          // and every other lane's
    return true;
  }
};

}  // namespace distmm
