// Stores to another block's shared memory. They land late, and an mbarrier there counts them.
#include <array>

#include "machine.hpp"

namespace model {

u32 cluster_blocks() { return running->block->launch->cluster; }

void store_async(void* to, const void* from, void* object, u32 block_in_cluster) {
  Thread& thread = caller();
  if (cluster_blocks() == 1) undefined(thread, "st.async needs a cluster of several blocks");
  std::array<u8, 16> data;
  std::memcpy(data.data(), from, data.size());
  const u32 offset = thread.block->offset_of(to, data.size());
  if (offset % data.size() != 0) undefined(thread, "a misaligned st.async");
  Block& block = thread.block->in_cluster(block_in_cluster);
  Mbarrier& barrier = mbarrier_at(thread, block, thread.block->offset_of(object, 8));
  ++block.copies_in_flight;
  after(latency(),
        [&block, &barrier, offset, data, before = thread.view.release(), pc = thread.pc] {
          u8* const place = block.shared() + offset;
          const Stamp stamp{barrier.actor, barrier.phase + 1};
          block.region->touch(place, data.size(), before, {stamp, pc, true, false, false});
          std::memcpy(place, data.data(), data.size());
          --block.copies_in_flight;
          complete_bytes(barrier, data.size());
        });
}

}  // namespace model
