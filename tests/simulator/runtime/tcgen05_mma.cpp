// Blackwell's tcgen05.mma, dense and with both operands in shared memory. An instruction runs only
// as a commit that tracks it is about to arrive, and each arrival has its own latency.
#include "operands.hpp"
#include "tensor_memory.hpp"

namespace model {
namespace {

struct TensorMma {
  std::vector<Block*> blocks;
  u32 m, n;
  u32 row, column;  // of D
  MatrixLayout a, b;
  Format a_format, b_format;
  bool negate, add;
  View before, before_in_tensor_memory;
  Access access;

  u32 block_rows() const { return m / blocks.size(); }
};

u32 field(u64 word, int bit, int bits) { return word >> bit & ((1 << bits) - 1); }

MatrixLayout decode_matrix(const Thread& thread, u64 descriptor, bool transposed) {
  if (field(descriptor, 46, 3) != 1 || descriptor & 0x1fe0'0000'c000'c000ull) {
    undefined(thread, "a descriptor's fixed bits are wrong");
  }
  const u32 mode = field(descriptor, 61, 3);
  if (mode % 2 != 0 || field(descriptor, 49, 4) != 0) {
    undefined(thread, "a descriptor's swizzle, base offset or stride mode is not modelled");
  }
  constexpr u32 kSpans[] = {16, 128, 64, 32};
  const auto bytes = [&](int bit) { return field(descriptor, bit, 14) << 4; };
  return {bytes(0), bytes(16), bytes(32), kSpans[mode / 2], transposed};
}

Format decode_format(const Thread& thread, MmaKind kind, u32 code) {
  if (kind == MmaKind::f16 && code <= 1) return code ? Format::bf16 : Format::fp16;
  if (kind == MmaKind::f8f6f4 && code == 0) return Format::e4m3;
  undefined(thread, "an operand's format is not modelled");
}

TensorMma decode_mma(Thread& thread, int blocks, MmaKind kind, u32 d, u64 a, u64 b, u32 word) {
  if (word & (1 << 3 | 1 << 6 | 1 << 23 | 1 << 29)) undefined(thread, "reserved instruction bits");
  if (field(word, 2, 1) || field(word, 4, 2) != 1 || field(word, 30, 2)) {
    undefined(thread, "only dense products in fp32 are modelled");
  }
  const TensorMma mma{
      .blocks = cta_group(thread, blocks),
      .m = field(word, 24, 5) << 4,
      .n = field(word, 17, 6) << 3,
      .row = d >> 16,
      .column = d & 0xffff,
      .a = decode_matrix(thread, a, field(word, 15, 1)),
      .b = decode_matrix(thread, b, field(word, 16, 1)),
      .a_format = decode_format(thread, kind, field(word, 7, 3)),
      .b_format = decode_format(thread, kind, field(word, 10, 3)),
      .negate = field(word, 13, 1) != field(word, 14, 1),
  };
  const u32 n_unit = blocks * (mma.b.mn_major && kind == MmaKind::f8f6f4 ? 16 : 8);
  if ((mma.m != 64 * blocks && mma.m != 128 * blocks) || mma.n % n_unit != 0 || mma.n - 1 >= 256) {
    undefined(thread, "no tcgen05.mma has that shape");
  }
  if (mma.row != 0 && !(mma.m == 64 && mma.row == 16))
    undefined(thread, "D starts in a wrong lane");
  return mma;
}

// The ISA's data-path layouts. A pair with 64 rows a block folds D's right half below its left.
bool folds(const TensorMma& mma) { return mma.blocks.size() == 2 && mma.m == 128; }
u32 width_of(const TensorMma& mma) { return folds(mma) ? mma.n / 2 : mma.n; }
u32 lane_of(const TensorMma& mma, u32 row, u32 col) {
  if (mma.m == 64) return mma.row + row / 16 * 32 + row % 16;
  return row + col / width_of(mma) * 64;
}

// Each block of a pair holds its own rows of A and D, and half of B's columns.
void execute(const TensorMma& mma) {
  static float a[kMostInstructionK * 128], b[2][kMostInstructionK * 256];
  const u32 rows = mma.block_rows(), cols = mma.n / mma.blocks.size(), width = width_of(mma);
  Access read = mma.access, write = mma.access;
  read.async = write.write = true;
  for (size_t i = 0; i < mma.blocks.size(); ++i) {
    read_operand(*mma.blocks[i], mma.b, mma.b_format, 0, cols, mma.before, read, b[i]);
  }
  for (Block* block : mma.blocks) {
    TensorMemory& memory = TensorMemory::of(*block);
    read_operand(*block, mma.a, mma.a_format, 0, rows, mma.before, read, a);
    for (u32 row = 0; row < rows; ++row) {
      for (u32 first = 0; first < mma.n; first += cols) {
        const u32 lane = lane_of(mma, row, first), column = mma.column + first % width;
        if (row % TensorMemory::kBandRows == 0) {
          memory.touch(lane, column, cols, mma.before_in_tensor_memory, write);
        }
        float* __restrict const sums = &memory.cells[lane][column];
        if (!mma.add) std::fill_n(sums, cols, 0.0f);
        for (int k = 0; k < instruction_k(mma.a_format); ++k) {
          const float factor = mma.negate ? -a[k * rows + row] : a[k * rows + row];
          const float* const line = &b[first / cols][k * cols];
          for (size_t col = 0; col < cols; ++col) sums[col] += factor * line[col];
        }
      }
    }
    --block->copies_in_flight;
  }
}

}  // namespace

// One thread's instructions. Only those with one accumulator, shape and kind form a pipeline, which
// is an actor. A commit's number is its time.
struct TensorMmas {
  std::map<std::tuple<u32, u32, u32, MmaKind>, Stamp> pipelines;
  std::deque<TensorMma> in_flight;
  View last_issue;
  u32 committed = 0;

  static TensorMmas& of(Thread& thread) {
    if (!thread.tensor_mmas) thread.tensor_mmas = std::make_shared<TensorMmas>();
    return *thread.tensor_mmas;
  }
};

void tcgen05_mma(int blocks, MmaKind kind, u32 d, u64 a, u64 b, u32 instruction, bool add) {
  Thread& thread = caller();
  TensorMma mma = decode_mma(thread, blocks, kind, d, a, b, instruction);
  for (Block* block : mma.blocks) {
    if (block->live_warps == 0) undefined(thread, "the pair's other block has exited");
    TensorMemory::of(*block).check_allocated(thread, mma.column, width_of(mma));
    ++block->copies_in_flight;
  }
  TensorMmas& own = TensorMmas::of(thread);
  Stamp& stamp = own.pipelines[{d, mma.m, mma.n, kind}];
  if (stamp.time == 0) {
    Block& block = *thread.block;
    stamp.actor = block.launch->new_async_actor("a tcgen05.mma of thread", block, thread.index);
  }
  stamp.time = own.committed + 1;
  mma.add = add;
  mma.access = {stamp, thread.pc};
  mma.before = own.last_issue = thread.view.release();
  mma.before_in_tensor_memory = {nullptr, stamp};
  mma.before_in_tensor_memory.acquire(tensor_view(thread));
  own.in_flight.push_back(std::move(mma));
  machine->mma_log.insert(machine->mma_log.end(), {a, b, instruction});
}

void tcgen05_commit(int blocks, void* object, u16 multicast) {
  Thread& thread = caller();
  cta_group(thread, blocks);
  TensorMmas& own = TensorMmas::of(thread);
  const u32 commit = ++own.committed;
  Union tracked;
  tracked.add(own.last_issue);
  for (const auto& [key, stamp] : own.pipelines) tracked.add(stamp);
  const View done{tracked.take(), {}};
  const u32 targets =
      multicast ? multicast : 1 << thread.block->index % thread.block->launch->cluster;
  for (u32 rank = 0; rank < 16; ++rank) {
    if (!(targets >> rank & 1)) continue;
    Block& block = thread.block->in_cluster(rank);
    Mbarrier& barrier = mbarrier_at(thread, block, thread.block->offset_of(object, 8));
    ++block.copies_in_flight;
    after(latency(), [&thread, &own, &barrier, commit, done] {
      auto& queue = own.in_flight;
      for (; !queue.empty() && queue.front().access.stamp.time <= commit; queue.pop_front()) {
        execute(queue.front());
      }
      --barrier.block->copies_in_flight;
      barrier.committed = true;
      arrive_on(barrier, thread, done, 0);
    });
  }
}

// For machine.py: the three descriptors of each instruction so far.
extern "C" [[gnu::visibility("default")]] size_t model_mma_log(const u64** words) {
  *words = machine->mma_log.data();
  return machine->mma_log.size();
}

}  // namespace model
