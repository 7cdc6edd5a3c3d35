// mbarrier objects: a phase completes when no arrivals and no bytes are pending.
#include "machine.hpp"

namespace model {
namespace {

constexpr int kMostCount = (1 << 20) - 1;

void wake_waiters(Mbarrier& barrier) {
  for (Thread* thread : barrier.waiters) wake(*thread->warp, thread->bit());
  barrier.waiters.clear();
}

void complete_phase_if_due(Mbarrier& barrier) {
  if (std::abs(barrier.bytes) > kMostCount) fail("an mbarrier's byte count is out of range");
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  barrier.released.add(barrier.completed);
  barrier.completed = {barrier.released.take(), {barrier.actor, ++barrier.phase}};
  barrier.pending = barrier.expected;
  barrier.observed = false;
  machine->stalls = 0;
  wake_waiters(barrier);
}

void arrive(Thread& thread, Block& block, void* object, u32 expected_bytes) {
  yield(thread);
  Mbarrier& barrier = mbarrier_at(thread, block, thread.block->offset_of(object, 8));
  arrive_on(barrier, thread, thread.view.release(), expected_bytes);
}

}  // namespace

Mbarrier& mbarrier_at(Thread& user, Block& block, u32 offset) {
  if (block.live_warps == 0) undefined(user, "use of an mbarrier in a block that has exited");
  const auto found = block.mbarriers.find(offset);
  if (found != block.mbarriers.end()) {
    Mbarrier& barrier = found->second;
    const bool fenced = barrier.fenced_init.time != 0 && user.view.knows(barrier.fenced_init);
    if (fenced || user.view.knows(barrier.init)) return barrier;
  }
  undefined(user, "use of an mbarrier that may not be initialised yet");
}

void arrive_on(Mbarrier& barrier, const Thread& thread, const View& released, u32 expected_bytes) {
  if (barrier.pending == 0) undefined(thread, "more arrivals than the mbarrier's phase expects");
  if (!barrier.observed) undefined(thread, "an arrival before any wait saw the last phase end");
  barrier.released.add(released);
  barrier.bytes += expected_bytes;
  --barrier.pending;
  complete_phase_if_due(barrier);
}

void complete_bytes(Mbarrier& barrier, u32 bytes) {
  barrier.bytes -= bytes;
  complete_phase_if_due(barrier);
}

bool time_out_try_waits() {
  for (auto& [rank, gpu] : machine->gpus) {
    if (gpu.queue.empty()) continue;
    for (Block& block : gpu.queue.front().blocks) {
      for (auto& [offset, barrier] : block.mbarriers) wake_waiters(barrier);
    }
  }
  return !machine->events.empty();
}

void mbarrier_init(void* object, u32 arrivals) {
  Thread& thread = caller();
  Block& block = *thread.block;
  const u32 offset = block.offset_of(object, 8);
  if (offset % 8 != 0) undefined(thread, "misaligned mbarrier");
  if (arrivals == 0 || arrivals > kMostCount) undefined(thread, "arrival count out of range");
  if (block.mbarriers.contains(offset)) undefined(thread, "an mbarrier is initialised twice");
  const u32 address = kSharedStart + offset;
  block.mbarriers[offset] = {
      .block = &block,
      .address = address,
      .expected = arrivals,
      .pending = arrivals,
      .actor = block.launch->new_async_actor("a TMA load on mbarrier", block, address),
      .init = thread.view.self,
  };
}

// Releases this thread's initialisations, and nothing else, through the next cluster barrier.
void fence_mbarrier_init() {
  Thread& thread = caller();
  Block& block = *thread.block;
  Stamp& fence = thread.fenced_inits;
  if (fence.time++ == 0) {
    fence.actor = block.launch->new_async_actor("the inits of thread", block, thread.index);
  }
  for (auto& [offset, barrier] : block.mbarriers) {
    if (barrier.fenced_init.time == 0 && thread.view.knows(barrier.init)) {
      barrier.fenced_init = fence;
    }
  }
}

void mbarrier_arrive(void* barrier, u32 expected_bytes) {
  Thread& thread = caller();
  arrive(thread, *thread.block, barrier, expected_bytes);
}

void mbarrier_arrive_remote(void* barrier, u32 block_in_cluster, u32 expected_bytes) {
  Thread& thread = caller();
  arrive(thread, thread.block->in_cluster(block_in_cluster), barrier, expected_bytes);
}

// Suspends until the phase changes or nothing else can run. By the time that the thread looks, the
// phase may have changed again.
bool mbarrier_try_wait(void* object, u32 parity) {
  Thread& thread = caller();
  if (parity > 1) undefined(thread, "a parity is 0 or 1");
  Mbarrier& barrier = mbarrier_at(thread, *thread.block, thread.block->offset_of(object, 8));
  if (barrier.phase % 2 == parity) {
    barrier.waiters.push_back(&thread);
    thread.mbarrier = &barrier;
    suspend(thread, "mbarrier");
    thread.mbarrier = nullptr;
    if (barrier.phase % 2 == parity) return false;
  }
  barrier.observed = true;
  barrier.committed = false;
  thread.view.acquire(barrier.completed);
  return true;
}

}  // namespace model
