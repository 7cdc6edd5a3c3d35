// The block scales that travel with a chunk of FP8 rows, and share its flag or its packets.
#pragma once

#include "comm/gather_chunks.cuh"

namespace distmm {

// In a warp's registers. Unless `Scaled` there are none, and it does nothing.
template <bool Scaled>
struct ChunkScales {
  static constexpr int kCount = kChunkBytes / kScaleBlock / kWarpSize;

  float values[kCount]{};

  DISTMM_DEVICE void load_own(const Gather& gather, const Chunk& chunk) {
    const u32 first = u64(chunk.in_batch - gather.starts[chunk.source]) / kScaleBlock;
    const GatherScales& scales = gather.scales;
    for_each(chunk, [&](float& value, u32 i) {
      const u32 row = (first + i) / scales.k_blocks, k_block = first + i - row * scales.k_blocks;
      value = *scales.own.of<float>(chunk.batch, row).at(k_block);
    });
  }

  DISTMM_DEVICE void load_landed(const Gather& gather, u64 epoch, const Chunk& chunk) {
    const float* const from = landing(gather, gather.call.rank, epoch);
    for_each(chunk, [&](float& value, u32 i) { value = from[chunk.gathered / kScaleBlock + i]; });
  }

  DISTMM_DEVICE void land(const Gather& gather, int rank, u64 epoch, const Chunk& chunk) {
    store(landing(gather, rank, epoch), chunk);
  }

  // Into all the gathered scales.
  DISTMM_DEVICE void store(float* to, const Chunk& chunk) {
    for_each(chunk, [&](float value, u32 i) { to[chunk.gathered / kScaleBlock + i] = value; });
  }

 private:
  DISTMM_DEVICE static float* landing(const Gather& gather, int rank, u64 epoch) {
    return gather.scales.landings[rank] + epoch % 2 * (gather.buffer_bytes / sizeof(float));
  }

  template <class Visit>
  DISTMM_DEVICE void for_each(const Chunk& chunk, Visit&& visit) {
    DISTMM_UNROLL
    for (int i = 0; i < kCount * Scaled; ++i) {
      const int index = i * kWarpSize + ptx::lane_index();
      if (index * kScaleBlock < chunk.bytes) visit(values[i], index);
    }
  }
};

}  // namespace distmm
