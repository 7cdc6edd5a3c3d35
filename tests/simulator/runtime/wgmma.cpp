// Hopper's wgmma. Each warp computes its own 16 rows, and only when a wait demands it. Until then
// its accumulator registers hold NaN.
#include "operands.hpp"

namespace model {
namespace {

constexpr int kWarpRows = 16;
constexpr u32 kInFlight = 0x7fc0f1f1;

MatrixLayout decode(const Thread& thread, u64 descriptor, bool transposed) {
  const auto bytes = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
  if (descriptor & ~0xc00e'3fff'3fff'3fffull) undefined(thread, "a descriptor has reserved bits");
  if (descriptor >> 49 & 7) undefined(thread, "a descriptor's base offset is not modelled");
  constexpr u32 kSpans[] = {16, 128, 64, 32};
  return {bytes(0), bytes(16), bytes(32), kSpans[descriptor >> 62], transposed};
}

struct Issue {
  float* registers;
  Mma mma;
};

// A warp's rows of D, away from its registers while instructions on them are in flight.
struct Accumulator {
  int n;
  float* registers[kLanes];
  std::vector<float> rows;

  template <class Visit>
  void for_each(Visit&& visit) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < n / 2; ++i) {
        const int row = lane / 4 + i / 2 % 2 * 8, col = i / 4 * 8 + lane % 4 * 2 + i % 2;
        visit(registers[lane][i], rows[row * n + col]);
      }
    }
  }
};

void require_whole_warpgroup(Warp& warp, u32 lanes) {
  const Thread& first = *warp.lanes;
  if (lanes != ~0u || (first.index / 128 + 1) * 128 > warp.block->launch->threads) {
    undefined(*running, "wgmma needs whole warpgroups");
  }
}

}  // namespace

// One warp's instructions. A group's number is its time.
struct MmaGroups {
  struct Instruction {
    std::shared_ptr<Accumulator> d;
    MatrixLayout a, b;
    Format format;
    bool add;
    View before;
    Access access;
  };

  u32 actor;
  u32 committed = 0;
  bool fenced = false;  // since the registers were last the threads' to use
  std::deque<Instruction> in_flight;

  static MmaGroups& of(Warp& warp) {
    if (!warp.mma) {
      Block& block = *warp.block;
      const int index = warp.lanes->index / kLanes;
      warp.mma = std::make_shared<MmaGroups>(
          MmaGroups{block.launch->new_async_actor("a wgmma of warp", block, index)});
    }
    return *warp.mma;
  }

  std::shared_ptr<Accumulator> accumulator(Warp& warp, int n) {
    const auto registers = [&](int lane) {
      return static_cast<const Issue*>(warp.lanes[lane].operands)->registers;
    };
    for (const Instruction& other : in_flight) {
      if (other.d->registers[0] != registers(0)) continue;
      if (other.d->n != n) undefined(*running, "wgmmas of two shapes share registers");
      return other.d;
    }
    if (!fenced) undefined(*running, "wgmma without a wgmma.fence before it");
    auto d = std::make_shared<Accumulator>(Accumulator{n, {}, std::vector<float>(kWarpRows * n)});
    for (int lane = 0; lane < kLanes; ++lane) d->registers[lane] = registers(lane);
    d->for_each([](float& reg, float& element) {
      element = std::exchange(reg, std::bit_cast<float>(kInFlight));
    });
    return d;
  }

  void retire_oldest(Warp& warp) {
    const auto& [d, a_layout, b_layout, format, add, before, access] = in_flight.front();
    const int n = d->n, first_row = warp.lanes->index / kLanes % 4 * kWarpRows;
    static float a[kMostInstructionK * kWarpRows], b[kMostInstructionK * 256];
    read_operand(*warp.block, a_layout, format, first_row, kWarpRows, before, access, a);
    read_operand(*warp.block, b_layout, format, 0, n, before, access, b);
    for (int row = 0; row < kWarpRows; ++row) {
      float* __restrict const sums = &d->rows[row * n];
      if (!add) std::fill_n(sums, n, 0.0f);
      for (int k = 0; k < instruction_k(format); ++k) {
        for (int col = 0; col < n; ++col) sums[col] += a[k * kWarpRows + row] * b[k * n + col];
      }
    }
    if (d.use_count() == 1) {
      d->for_each([](float& reg, float element) {
        if (std::bit_cast<u32>(std::exchange(reg, element)) != kInFlight) {
          undefined(*running, "an accumulator was written while its wgmma was in flight");
        }
      });
      fenced = false;
    }
    in_flight.pop_front();
  }
};

void wgmma_fence() {
  converge(caller(), "wgmma.fence", ~0u, [](Warp& warp, u32 lanes) {
    MmaGroups::of(warp).fenced = true;
    wake(warp, lanes);
  });
}

void wgmma(float* accumulators, Mma mma) {
  Thread& thread = caller();
  if (mma.n % 8 != 0 || mma.n < 8 || mma.n > 256) undefined(thread, "no wgmma has that shape");
  const Issue issue{accumulators, mma};
  thread.operands = &issue;
  converge(thread, "wgmma.mma_async", ~0u, [](Warp& warp, u32 lanes) {
    require_whole_warpgroup(warp, lanes);
    // Any lane may be the one whose view the reads get.
    Thread& issuer = *running;
    const Mma& mma = static_cast<const Issue*>(issuer.operands)->mma;
    warp.for_each(lanes, [&](Thread& lane) {
      const Mma& own = static_cast<const Issue*>(lane.operands)->mma;
      if (own.a != mma.a || own.b != mma.b) undefined(lane, "the lanes' descriptors differ");
    });
    MmaGroups& groups = MmaGroups::of(warp);
    const Access access{{groups.actor, groups.committed + 1}, issuer.pc, false, false, true};
    groups.in_flight.push_back({groups.accumulator(warp, mma.n),
                                decode(issuer, mma.a, mma.transpose_a),
                                decode(issuer, mma.b, mma.transpose_b), mma.format, mma.add,
                                issuer.view.release(), access});
    wake(warp, lanes);
  });
}

void wgmma_commit() {
  converge(caller(), "wgmma.commit_group", ~0u, [](Warp& warp, u32 lanes) {
    ++MmaGroups::of(warp).committed;
    wake(warp, lanes);
  });
}

void wgmma_wait(u32 pending) {
  Thread& thread = caller();
  thread.operands = &pending;
  converge(thread, "wgmma.wait_group", ~0u, [](Warp& warp, u32 lanes) {
    require_whole_warpgroup(warp, lanes);
    MmaGroups& groups = MmaGroups::of(warp);
    const u32 pending = *static_cast<const u32*>(running->operands);
    const u32 group = groups.committed - std::min(pending, groups.committed);
    while (!groups.in_flight.empty() && groups.in_flight.front().access.stamp.time <= group) {
      groups.retire_oldest(warp);
    }
    warp.for_each(lanes,
                  [&](Thread& lane) { lane.view.acquire({nullptr, {groups.actor, group}}); });
    wake(warp, lanes);
  });
}

}  // namespace model
