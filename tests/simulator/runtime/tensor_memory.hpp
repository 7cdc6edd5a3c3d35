// A block's tensor memory, and what a thread has under way in it.
#pragma once

#include "machine.hpp"

namespace model {

struct TensorMemory {
  static constexpr u32 kRows = 128, kColumns = 512;  // the ISA calls the rows lanes
  // No instruction of the simulator takes fewer rows, so one byte of `history` stands for as many.
  static constexpr u32 kBandRows = 16;

  static TensorMemory& of(Block& block);

  // Fails unless the columns are allocated.
  void check_allocated(const Thread& user, u32 column, u32 count) const;
  // Records an access to the band of rows that starts at `row`.
  void touch(u32 row, u32 column, u32 count, const View& before, const Access& access);

  float cells[kRows][kColumns];
  std::map<u32, u32> allocations;  // their widths, by first column
  u32 last_width = kColumns;
  u32 collectives = 0;  // allocations and deallocations so far
  bool relinquished = false;

 private:
  alignas(16) u8 bands_[kRows / kBandRows][kColumns];
  ProxyFences no_fences_;
  Region history_{bands_, sizeof(bands_), no_fences_};
};

// Fails unless the whole kernel uses this .cta_group. Returns the blocks, the even one first.
std::vector<Block*> cta_group(Thread& thread, int blocks);

// What precedes the thread's next asynchronous access to tensor memory.
View tensor_view(const Thread& thread);

}  // namespace model
