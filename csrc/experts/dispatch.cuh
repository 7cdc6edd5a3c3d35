// Sends a rank's picks and tokens to their experts' ranks, and makes the routes from what arrives.
#pragma once

#include "comm/launch_barrier.cuh"
#include "epilogue/quantize.cuh"
#include "experts/pull.cuh"
#include "ptx/collective.cuh"
#include "ptx/launch.cuh"

namespace distmm {

// A pick on its way to its expert's rank, where `expert` counts from that rank's first.
struct alignas(16) SentPick {
  int pick, expert;
  float weight;
};

// Each of a rank's two buffers has an *inbox* for each sender. That holds a row for each of the
// sender's tokens, then its picks of this rank's experts in their order, and where each expert's
// picks end. The addresses are those of the first buffer. Without a group there is one inbox, of
// rows alone, which may be the caller's tensor.
struct Dispatch {
  Picks picks;
  Routes routes;
  Pull pull;
  const u8* sources[2];  // the tokens, and in a backward pass their gradients
  i64 source_strides[2];
  int parts;    // how many of those go into each row, side by side
  int vectors;  // of eight values, in each part
  int pushed;   // a token is pushed to a rank if it picks one of the first so many experts there
  int team;     // the warps that sort each expert's picks: a power of two
  int sorting_blocks;
  i64 token_bytes, slot_bytes;  // from one row to the next
  i64 picks_offset, ends_offset, inbox_bytes, buffer_bytes;
  u8* inboxes;
  u8* outboxes[kMaxRanks];       // this rank's inbox on each rank
  const u8* origins[kMaxRanks];  // each rank's inbox on itself
  u8* slots[kMaxRanks];
  Call call;

  DISTMM_DEVICE i64 buffer(u64 epoch) const { return epoch % 2 * buffer_bytes; }
  DISTMM_DEVICE SentPick* picks_in(u8* inbox) const {
    return reinterpret_cast<SentPick*>(inbox + picks_offset);
  }
  DISTMM_DEVICE int* ends_in(u8* inbox) const {
    return reinterpret_cast<int*>(inbox + ends_offset);
  }

  // The outputs go back in the next epoch.
  DISTMM_DEVICE Route route(int sender, const SentPick& sent, u64 epoch) const {
    const i64 row = buffer(epoch) + i64{sent.pick / picks.top_k} * token_bytes;
    return {inboxes + sender * inbox_bytes + row,
            sender == call.rank ? nullptr : origins[sender] + row,
            slots[sender] + buffer(epoch + 1) + sent.pick * slot_bytes, sent.weight, sent.expert};
  }
};

constexpr int kDispatchWarps = 16;

struct SortScratch {
  int before[kDispatchWarps], own[kDispatchWarps];
};

namespace detail {

// Calls `visit(pick, expert)` on all lanes together, for the picks from `begin` to `end` in order.
template <class Visit>
DISTMM_DEVICE void scan_picks(const Picks& picks, int begin, int end, Visit&& visit) {
  constexpr int kInFlight = 8;
  DISTMM_NO_UNROLL
  for (int first = begin; first < end; first += kInFlight * kWarpSize) {
    const int own = first + ptx::lane_index();
    int experts[kInFlight];
    DISTMM_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      experts[i] = picks.expert(lesser(own + i * kWarpSize, end - 1));
    DISTMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize >= end) break;
      visit(own + i * kWarpSize, own + i * kWarpSize < end ? experts[i] : -1);
    }
  }
}

// Each team reads all the picks, so it needs no other block's counts, and the order is the same in
// every run.
template <bool Alone>
DISTMM_DEVICE void sort_picks(const Dispatch& job, u64 epoch) {
  SortScratch& counts = ptx::dynamic_shared<SortScratch>();
  const Picks& picks = job.picks;
  const int warp = ptx::warp_index(), lane = ptx::lane_index(), member = warp & (job.team - 1);
  const int expert = (ptx::block_index() * kDispatchWarps + warp) / job.team;
  const int rank = expert / job.routes.experts, first_there = rank * job.routes.experts;
  const int all = picks.exists(expert) ? picks.tokens * picks.top_k : 0;
  const int share = ceil_div(all, job.team * kWarpSize) * kWarpSize;
  const int begin = lesser(member * share, all), end = lesser(begin + share, all);

  int before = 0, own = 0;
  scan_picks(picks, begin, end, [&](int, int found) {
    before += found >= first_there && found < expert;
    own += found == expert;
  });
  before = ptx::redux_add<kWarpSize>(before), own = ptx::redux_add<kWarpSize>(own);
  if (lane == 0) counts.before[warp] = before, counts.own[warp] = own;
  ptx::block_sync();
  if (!picks.exists(expert)) return;
  const int other = warp - member + lane;
  int row = ptx::redux_add<kWarpSize>(
      lane < job.team ? counts.before[other] + (lane < member ? counts.own[other] : 0) : 0);

  u8* const outbox = job.outboxes[rank] + job.buffer(epoch);
  int* const ends = Alone ? job.routes.offsets : job.ends_in(outbox);
  if (member == job.team - 1 && lane == 0) ends[expert - first_there] = row + own;
  if (own == 0) return;
  const int first = row;
  scan_picks(picks, begin, end, [&](int pick, int found) {
    const u32 lanes = ptx::warp_ballot(found == expert);
    const int at = row + ptx::count_bits(lanes & ((1u << lane) - 1));
    if (found == expert) {
      if constexpr (Alone) {
        job.routes.rows[at].expert = pick;
      } else {
        job.picks_in(outbox)[at] = {pick, expert - first_there, picks.weight(pick)};
      }
    }
    row += ptx::count_bits(lanes);
  });
  if constexpr (Alone) {
    // Few lanes find a pick at a time, so they have only noted it. Now all make routes.
    ptx::warp_sync();
    DISTMM_NO_UNROLL
    for (int at = first + lane; at < row; at += kWarpSize) {
      const int pick = job.routes.rows[at].expert;
      job.routes.rows[at] = job.route(0, {pick, expert, picks.weight(pick)}, epoch);
    }
  }
}

// On a whole warp: the ranks that get a token's row now. One that waits to be pulled goes to this
// rank's own inbox. If it `tells`, the ranks that want the token learn whether it was pushed.
DISTMM_DEVICE u32 takers_of(const Dispatch& job, int token, u64 epoch, bool tells) {
  const Picks& picks = job.picks;
  const int lane = ptx::lane_index();
  u32 wanted = 0, pushed = 0;
  DISTMM_NO_UNROLL
  for (int nth = lane; nth < picks.top_k; nth += kWarpSize) {
    const int expert = picks.expert(token * picks.top_k + nth), rank = expert / job.routes.experts;
    if (!picks.exists(expert)) continue;
    wanted |= 1 << rank;
    pushed |= (expert - rank * job.routes.experts < job.pushed) << rank;
  }
  wanted = ptx::redux_or<kWarpSize>(wanted), pushed = ptx::redux_or<kWarpSize>(pushed);
  if (tells && job.pull.drawn && (wanted >> lane & 1)) {
    u8* const row = job.outboxes[lane] + job.buffer(epoch) + token * job.token_bytes;
    *reinterpret_cast<u64*>(row + job.pull.bytes) = pushed >> lane & 1 ? kLanded : kAbsent;
  }
  return pushed | (wanted != pushed) << job.call.rank;
}

// If it `Quantizes`, a row is e4m3, padded with zeros to whole vectors, and then its scales.
template <class Element, bool Quantizes, bool Alone>
DISTMM_DEVICE void send_tokens(const Dispatch& job, u64 epoch) {
  constexpr int kInFlight = 4;
  const int blocks = ptx::grid_blocks() - job.sorting_blocks, vectors = job.vectors;
  const int pieces = ceil_div(vectors, kInFlight * kWarpSize), per_token = job.parts * pieces;
  DISTMM_NO_UNROLL
  for (i64 item = ptx::warp_index() * blocks + ptx::block_index() - job.sorting_blocks;
       item < i64{job.picks.tokens} * per_token; item += kDispatchWarps * blocks) {
    const int token = item / per_token, nth = item % per_token, part = nth >= pieces;
    const int first = (nth - part * pieces) * kInFlight * kWarpSize + ptx::lane_index();
    const u8* const from = job.sources[part] + token * job.source_strides[part];
    Bytes16 values[kInFlight];
    DISTMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * kWarpSize;
      values[i] = at < vectors ? ptx::load_once(from + i64{at} * 16) : Bytes16{};
    }
    const u32 takers = Alone ? 1 : takers_of(job, token, epoch, nth == 0);
    const auto for_each_taker = [&](auto&& store) {
      DISTMM_NO_UNROLL
      for (u32 left = takers; left; left &= left - 1) {
        store(job.outboxes[ptx::lowest_bit(left)] + job.buffer(epoch) + token * job.token_bytes);
      }
    };
    DISTMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * kWarpSize;
      if constexpr (Quantizes) {
        const Quantized<8> found(ptx::widen_vector<float, Element>(values[i]));
        const int padded = ceil_div(vectors, 2) * 2;
        if (at >= padded) continue;
        for_each_taker([&](u8* row) {
          found.store(reinterpret_cast<e4m3*>(row), reinterpret_cast<float*>(row + padded * 8), 1,
                      at * 8);
        });
      } else if (at < vectors) {
        for_each_taker(
            [&](u8* row) { ptx::store_weak(row + (part * vectors + at) * 16, values[i]); });
      }
    }
  }
}

// On every thread. An expert's rows are those of rank 0, then those of rank 1, and so on.
DISTMM_DEVICE void merge_picks(const Dispatch& job, u64 epoch) {
  const int ranks = job.call.ranks, experts = job.routes.experts, lane = ptx::lane_index();
  const auto inbox = [&](int sender) {
    return job.inboxes + job.buffer(epoch) + sender * job.inbox_bytes;
  };
  // Counts the first `row` picks that one sender has for this rank, and the others' before those.
  const auto rows_before = [&](int sender, int expert, int row) {
    DISTMM_UNROLL
    for (int other = 0; other < kMaxRanks; ++other) {
      const int last = expert - (other > sender);
      if (other < ranks && other != sender && last >= 0) row += job.ends_in(inbox(other))[last];
    }
    return row;
  };
  const int count = lane < ranks ? job.ends_in(inbox(lane))[experts - 1] : 0;
  const int warps = ptx::grid_blocks() * kDispatchWarps;
  const int warp = ptx::block_index() * kDispatchWarps + ptx::warp_index();
  // The last warps take the offsets, since the first have picks.
  DISTMM_NO_UNROLL
  for (int expert = (warps - 1 - warp) * kWarpSize + lane; expert < experts;
       expert += warps * kWarpSize) {
    job.routes.offsets[expert] = rows_before(ranks, expert, 0);
  }
  const int most = ptx::redux_max<kWarpSize>(count);
  DISTMM_NO_UNROLL
  for (int item = warp; item / ranks * kWarpSize < most; item += warps) {
    const int sender = item % ranks, nth = item / ranks * kWarpSize + lane;
    if (nth >= ptx::warp_broadcast(count, sender)) continue;
    const SentPick sent = job.picks_in(inbox(sender))[nth];
    job.routes.rows[rows_before(sender, sent.expert, nth)] = job.route(sender, sent, epoch);
  }
}

}  // namespace detail

// Waits for nothing. `Alone`, it makes the routes. Otherwise it sends for the epoch that
// `route_kernel` is about to begin.
template <class Element, bool Quantizes, bool Alone>
DISTMM_DEVICE void dispatch_kernel(const Dispatch& job) {
  ptx::wait_for_last_launch();
  ptx::allow_next_launch();
  const u64 epoch = Alone ? 0 : job.call.begin();
  if (!Alone && epoch == 0) return;
  if (ptx::block_index() < job.sorting_blocks) {
    detail::sort_picks<Alone>(job, epoch);
  } else {
    detail::send_tokens<Element, Quantizes, Alone>(job, epoch);
  }
}

// After a fault it leaves every expert with no rows, so the matmuls touch no peer's memory.
DISTMM_DEVICE void route_kernel(const Dispatch& job) {
  LaunchBarrier& barrier = ptx::dynamic_shared<LaunchBarrier>();
  ptx::wait_for_last_launch();
  ptx::allow_next_launch();
  if (job.pull.drawn && ptx::block_index() == 0 && ptx::thread_index() == 0) *job.pull.drawn = 0;
  const bool passed = barrier.pass(job.call);
  if (passed) detail::merge_picks(job, barrier.epoch());
  ptx::block_sync();  // the block's offsets precede the zeros that may replace them
  if (ptx::warp_index() != 0 || !barrier.leave(job.call)) return;
  if (passed && (ptx::grid_blocks() == 1 || !job.call.has_failed())) return;
  DISTMM_NO_UNROLL
  for (int expert = ptx::lane_index(); expert < job.routes.experts; expert += kWarpSize) {
    job.routes.offsets[expert] = 0;
  }
}

}  // namespace distmm
