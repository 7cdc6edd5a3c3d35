// Where the lanes of a warp meet, and the warps of a block or a cluster. None waits for a thread
// that has exited. Only barriers order memory: votes and shuffles don't.
#include "machine.hpp"

namespace model {
namespace {

// What a shuffle reads from a lane that takes no part.
constexpr u32 kUndefined = 0xffc0dead;

struct Exchange {
  u32 value, source;
};

struct Reduction {
  u32 value;
  u32 (*combine)(u32, u32);
};

struct Arrival {
  u32 id, threads;
};

template <class Operands>
const Operands& operands(const Thread& thread) {
  return *static_cast<const Operands*>(thread.operands);
}

void complete_meetings(Warp& warp) {
  for (size_t i = warp.meetings.size(); i-- > 0;) {
    const Warp::Meeting meeting = warp.meetings[i];
    if (meeting.arrived != (meeting.mask & warp.live)) continue;
    warp.meetings.erase(warp.meetings.begin() + i);
    meeting.complete(warp, meeting.arrived);
  }
}

// `ordered`: every thread released its view, so their union replaces each.
void open(Barrier& barrier, bool ordered) {
  const Clock all = barrier.released.take();
  Clock before, joined;
  for (Warp* warp : barrier.warps) {
    warp->for_each(warp->live, [&](Thread& lane) {
      if (!ordered && (!joined || lane.view.seen != before)) {
        Union both;
        both.add(View{before = lane.view.seen, {}});
        both.add(View{all, {}});
        joined = both.take();
      }
      lane.view.seen = ordered ? all : joined;
    });
    wake(*warp, warp->live);
  }
  barrier = {};
}

// A barrier counts whole warps, even one that lacks some lanes.
void open_if_full(Block& block, Barrier& barrier) {
  const size_t warps = barrier.threads == kWholeBlock ? block.live_warps : barrier.threads / kLanes;
  if (!barrier.warps.empty() && barrier.warps.size() == warps) open(barrier, true);
}

void open_if_cluster_is_full(Block& block) {
  Barrier& barrier = block.in_cluster(0).cluster_barrier;
  size_t warps = 0;
  for (int i = 0; i < block.launch->cluster; ++i) warps += block.in_cluster(i).live_warps;
  if (!barrier.warps.empty() && barrier.warps.size() == warps) open(barrier, false);
}

}  // namespace

void converge(Thread& thread, const char* wait, u32 mask, Completion complete) {
  if (!(mask & thread.bit())) undefined(thread, text("%s by a lane outside its mask", wait));
  auto& meetings = thread.warp->meetings;
  auto meeting = std::find_if(meetings.begin(), meetings.end(), [&](const Warp::Meeting& other) {
    return other.complete == complete && other.mask == mask;
  });
  if (meeting == meetings.end()) meeting = meetings.insert(meeting, {complete, mask, 0});
  meeting->arrived |= thread.bit();
  complete_meetings(*thread.warp);
  suspend(thread, wait);
}

void leave_barriers(Thread& exited) {
  complete_meetings(*exited.warp);
  if (exited.warp->live != 0) return;
  for (Barrier& barrier : exited.block->barriers) open_if_full(*exited.block, barrier);
  open_if_cluster_is_full(*exited.block);
}

void warp_barrier(u32 mask) {
  converge(caller(), "bar.warp.sync", mask, [](Warp& warp, u32 lanes) {
    Union released;
    warp.for_each(lanes, [&](Thread& lane) { released.add(lane.view.release()); });
    const Clock all = released.take();
    warp.for_each(lanes, [&](Thread& lane) { lane.view.seen = all; });
    wake(warp, lanes);
  });
}

u32 ballot(u32 mask, bool vote) {
  Thread& thread = caller();
  thread.operands = &vote;
  converge(thread, "vote.sync", mask, [](Warp& warp, u32 lanes) {
    u32 votes = 0;
    warp.for_each(lanes, [&](Thread& lane) { votes |= operands<bool>(lane) ? lane.bit() : 0; });
    warp.for_each(lanes, [&](Thread& lane) { lane.result = votes; });
    wake(warp, lanes);
  });
  return thread.result;
}

u32 shuffle(u32 mask, u32 value, u32 source_lane) {
  Thread& thread = caller();
  const Exchange exchange{value, source_lane % kLanes};
  thread.operands = &exchange;
  converge(thread, "shfl.sync", mask, [](Warp& warp, u32 lanes) {
    warp.for_each(lanes, [&](Thread& lane) {
      const u32 source = operands<Exchange>(lane).source;
      lane.result = lanes >> source & 1 ? operands<Exchange>(warp.lanes[source]).value : kUndefined;
    });
    wake(warp, lanes);
  });
  return thread.result;
}

u32 redux(u32 mask, u32 value, u32 (*combine)(u32, u32)) {
  Thread& thread = caller();
  const Reduction reduction{value, combine};
  thread.operands = &reduction;
  converge(thread, "redux.sync", mask, [](Warp& warp, u32 lanes) {
    Reduction all = operands<Reduction>(warp.lanes[std::countr_zero(lanes)]);
    warp.for_each(lanes & (lanes - 1), [&](Thread& lane) {
      all.value = all.combine(all.value, operands<Reduction>(lane).value);
    });
    warp.for_each(lanes, [&](Thread& lane) { lane.result = all.value; });
    wake(warp, lanes);
  });
  return thread.result;
}

// The ISA promises only that the choice is deterministic, so it isn't lane 0.
bool elect(u32 mask) {
  Thread& thread = caller();
  converge(thread, "elect.sync", mask, [](Warp& warp, u32 lanes) {
    warp.for_each(lanes, [&](Thread& lane) { lane.result = lane.bit() == std::bit_floor(lanes); });
    wake(warp, lanes);
  });
  return thread.result;
}

void block_barrier(u32 id, u32 threads) {
  Thread& thread = caller();
  if (id >= 16 || (threads != kWholeBlock && (threads == 0 || threads % kLanes != 0))) {
    undefined(thread, text("there is no barrier %u of %u threads", id, threads));
  }
  const Arrival arrival{id, threads};
  thread.operands = &arrival;
  converge(thread, "barrier.cta", ~0u, [](Warp& warp, u32 lanes) {
    const Arrival& first = operands<Arrival>(warp.lanes[std::countr_zero(lanes)]);
    Barrier& barrier = warp.block->barriers[first.id];
    if (barrier.warps.empty()) barrier.threads = first.threads;
    warp.for_each(lanes, [&](Thread& lane) {
      const Arrival& own = operands<Arrival>(lane);
      if (own.id != first.id || own.threads != barrier.threads) {
        undefined(lane, text("threads disagree about barrier %u", first.id));
      }
      barrier.released.add(lane.view.release());
    });
    barrier.warps.push_back(&warp);
    open_if_full(*warp.block, barrier);
  });
}

void cluster_barrier(Order arrival) {
  Thread& thread = caller();
  Union& released = thread.block->in_cluster(0).cluster_barrier.released;
  released.add(thread.fenced_inits);
  if (arrival == Order::release) released.add(thread.view.release());
  converge(thread, "barrier.cluster", ~0u, [](Warp& warp, u32) {
    warp.block->in_cluster(0).cluster_barrier.warps.push_back(&warp);
    open_if_cluster_is_full(*warp.block);
  });
}

}  // namespace model
