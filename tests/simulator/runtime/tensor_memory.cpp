// Blackwell's tensor memory: allocation, loads, and the fences that tie it to other barriers.
//
// An asynchronous access follows only what its thread knew at its last fence::after_thread_sync. A
// load precedes only what follows a wait::ld and then, on another thread, a before_thread_sync.
#include "tensor_memory.hpp"

namespace model {
namespace {

// For .sync.aligned instructions, whose `operand` must be the same on all lanes.
void align_lanes(Thread& thread, const char* instruction, u64 operand) {
  const std::pair<const char*, u64> mine{instruction, operand};
  thread.operands = &mine;
  converge(thread, instruction, ~0u, [](Warp& warp, u32 lanes) {
    const auto of = [](Thread& lane) { return *static_cast<decltype(&mine)>(lane.operands); };
    if (lanes != ~0u) undefined(*running, "a tcgen05 instruction needs a whole warp");
    warp.for_each(lanes, [&](Thread& lane) {
      if (of(lane) != of(*warp.lanes)) undefined(lane, "the lanes' tcgen05 instructions differ");
    });
    wake(warp, lanes);
  });
}

// Runs `act(blocks)` once for the warp. In a pair it may or may not wait for the other block's.
template <class Act>
void manage(Thread& thread, int blocks, const char* instruction, u64 operand, Act&& act) {
  const void* const pc = thread.pc;
  align_lanes(thread, instruction, operand);
  if (thread.index % kLanes == 0) {
    const std::vector<Block*> group = cta_group(thread, blocks);
    const u32 turn = ++TensorMemory::of(*thread.block).collectives;
    for (Block* block : group) {
      if (!block->started) undefined(thread, "the pair's other block may not have started");
    }
    act(group);
    if (machine->random() % 2) {
      for (Block* block : group) {
        while (TensorMemory::of(*block).collectives < turn) pause(thread, 1000, instruction);
      }
    }
  }
  warp_barrier(~0u);
  thread.pc = pc;
}

}  // namespace

TensorMemory& TensorMemory::of(Block& block) {
  if (!block.tensor_memory) block.tensor_memory = std::make_shared<TensorMemory>();
  return *block.tensor_memory;
}

void TensorMemory::check_allocated(const Thread& user, u32 column, u32 count) const {
  u32 reached = column;
  for (const auto& [first, width] : allocations) {
    if (first <= reached) reached = std::max(reached, first + width);
  }
  if (reached < column + count) undefined(user, "use of tensor memory that is not allocated");
}

void TensorMemory::touch(u32 row, u32 column, u32 count, const View& before, const Access& access) {
  history_.touch(&bands_[row / kBandRows][column], count, before, access);
}

std::vector<Block*> cta_group(Thread& thread, int blocks) {
  Block& block = *thread.block;
  if (std::exchange(block.launch->cta_group, blocks) == 3 - blocks) {
    undefined(thread, "a kernel's tcgen05 instructions differ in .cta_group");
  }
  if (blocks == 1) return {&block};
  const u32 even = block.index % block.launch->cluster & ~1;
  return {&block.in_cluster(even), &block.in_cluster(even + 1)};
}

View tensor_view(const Thread& thread) {
  View view = thread.tensor_fence;
  view.acquire({nullptr, thread.tensor_loads});
  return view;
}

void check_tcgen05_is_finished(Thread& last) {
  const auto& memory = last.block->tensor_memory;
  if (memory && !memory->allocations.empty()) {
    undefined(last, "its block exits with tensor memory allocated");
  }
  for (const auto& [offset, barrier] : last.block->mbarriers) {
    if (barrier.committed) undefined(last, "its block exits under a commit that no wait saw");
  }
}

// Takes the last free columns, so that no kernel can count on address zero.
void tcgen05_alloc(int blocks, u32* result, u32 columns) {
  Thread& thread = caller();
  manage(thread, blocks, "tcgen05.alloc", columns, [&](const auto&) {
    TensorMemory& memory = TensorMemory::of(*thread.block);
    if (!std::has_single_bit(columns) || columns < 32 || columns > memory.last_width) {
      undefined(thread, "columns are a power of two from 32 to 512, and no more than last time");
    }
    if (memory.relinquished) undefined(thread, "an allocation after the permit was given up");
    u32 end = TensorMemory::kColumns;
    for (auto at = memory.allocations.rbegin(); at != memory.allocations.rend(); ++at) {
      if (at->first + at->second + columns > end) end = at->first;
    }
    if (end < columns) undefined(thread, "waiting for free tensor memory is not modelled");
    const u32 first = end - columns;
    memory.allocations[first] = memory.last_width = columns;
    for (auto& row : memory.cells) std::fill_n(row + first, columns, __builtin_nanf(""));
    thread.block->offset_of(result, 4);
    thread.block->region->touch(result, 4, thread.view, {thread.view.self, thread.pc, true});
    *result = first;
  });
}

void tcgen05_relinquish(int blocks) {
  Thread& thread = caller();
  manage(thread, blocks, "tcgen05.relinquish_alloc_permit", 0,
         [&](const auto&) { TensorMemory::of(*thread.block).relinquished = true; });
}

// Counts as a write in all the group's blocks, which conflicts with all but another deallocation.
void tcgen05_dealloc(int blocks, u32 address, u32 columns) {
  Thread& thread = caller();
  manage(thread, blocks, "tcgen05.dealloc", u64{address} << 32 | columns, [&](const auto& group) {
    auto& allocations = TensorMemory::of(*thread.block).allocations;
    const auto found = allocations.find(address);
    if (found == allocations.end() || found->second != columns) {
      undefined(thread, "a deallocation that matches no allocation");
    }
    allocations.erase(found);
    View before = thread.view;
    before.acquire({nullptr, thread.tensor_loads});
    for (Block* block : group) {
      for (u32 row = 0; row < TensorMemory::kRows; row += TensorMemory::kBandRows) {
        TensorMemory::of(*block).touch(row, address, columns, before,
                                       {before.self, thread.pc, true, true});
      }
    }
  });
}

void tcgen05_fence_before() {
  Thread& thread = caller();
  thread.view.acquire({nullptr, thread.tensor_loads});
}

void tcgen05_fence_after() {
  Thread& thread = caller();
  thread.tensor_fence = thread.view.release();
}

// The ISA respects a dependency on the registers without any wait, so they are filled at once.
void tcgen05_load_16x256b(float* registers, u32 address, int repeats) {
  Thread& thread = caller();
  align_lanes(thread, "tcgen05.ld", address);
  const u32 row = address >> 16, column = address & 0xffff, lane = thread.index % kLanes;
  if (row % 16 != 0 || row / kLanes != thread.index / kLanes % 4u) {
    undefined(thread, "a warp can load only from its own quarter of tensor memory");
  }
  Block& block = *thread.block;
  Stamp& loads = thread.warp->tensor_loads;
  if (loads.time == 0) {
    const int warp = thread.index / kLanes;
    loads = {block.launch->new_async_actor("a tcgen05.ld of warp", block, warp), 1};
  }
  TensorMemory& memory = TensorMemory::of(block);
  memory.check_allocated(thread, column, 8 * repeats);
  memory.touch(row, column, 8 * repeats, thread.tensor_fence, {loads, thread.pc});
  for (int i = 0; i < 4 * repeats; ++i) {
    registers[i] =
        memory.cells[row + lane / 4 + i / 2 % 2 * 8][column + i / 4 * 8 + lane % 4 * 2 + i % 2];
  }
}

void tcgen05_wait_loads() {
  converge(caller(), "tcgen05.wait::ld", ~0u, [](Warp& warp, u32 lanes) {
    warp.for_each(lanes, [&](Thread& lane) { lane.tensor_loads = warp.tensor_loads; });
    if (warp.tensor_loads.time != 0) ++warp.tensor_loads.time;
    wake(warp, lanes);
  });
}

}  // namespace model
