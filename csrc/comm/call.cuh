// What every collective launch does: take an epoch, pass a barrier, wait within a bound, and
// report a fault. docs/architecture.md tells the protocol.
#pragma once

#include "gemm/roll_call.cuh"
#include "ptx/clock.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace distmm {

constexpr int kMaxRanks = 8;

// A digest of the call, then its description for error messages.
constexpr int kSignatureWords = kWarpSize - 1;

struct Header {
  u64 epoch;
  u64 signature[kSignatureWords];
};

// A fault word is zero, or the failed call's epoch above a fault. That is kMismatch, or the set of
// ranks that a wait gave up on: with kDeparted if they had left the group or died, else after the
// timeout. It ends no earlier call, which a slower rank may still finish. The host sets another
// bit, with no epoch, to end a launch.
constexpr u64 kMismatch = 1 << kMaxRanks;
constexpr u64 kDeparted = 2 << kMaxRanks;
constexpr int kFaultBits = 16;

// Only a wait that has lasted this long reads the host's memory, which is slow.
constexpr u64 kLongWaitNs = 10'000'000;

// Each rank has one, mapped by all. Entry r of an array is written by rank r alone.
struct Control {
  Header headers[2][kMaxRanks];  // by the epoch's parity
  u64 faults[kMaxRanks];
  u64 departures[kMaxRanks];  // zero, or the first epoch that a closed rank will not serve
  u64 probes[kMaxRanks];      // the host proves each link with these
  // Private to the rank.
  u64 epoch;         // of the last launch; advances once all of a launch's blocks have read it
  u64 failed_epoch;  // zero, or that of the first launch to fail
  Homes homes;
  u8 padding[48];  // every block polls the roll, so it has a cache line to itself
  Queues queues;
};

// In host memory, so that the host can see a fault without waiting for the GPU.
struct Report {
  u64 ready;
  u64 gone;  // the ranks that will send nothing more. The host writes it, with no driver call.
  u64 faults[kMaxRanks];
  u64 signatures[kMaxRanks][kSignatureWords];
};

struct Call {
  Control* controls[kMaxRanks];
  Report* report;
  u64 timeout_ns;
  int rank, ranks;
  u64 signature[kSignatureWords];

  DISTMM_DEVICE Control& own() const { return *controls[rank]; }

  // The launch's epoch, or zero if an earlier launch failed. All of its blocks get the same answer.
  DISTMM_DEVICE u64 begin() const {
    const u64 epoch = ptx::load_relaxed_sys(&own().epoch) + 1;
    const u64 failed = ptx::load_relaxed_sys(&own().failed_epoch);
    return failed != 0 && failed < epoch ? 0 : epoch;
  }

  // On a whole warp, once all of the launch's blocks have their epoch.
  DISTMM_DEVICE void advance(u64 epoch) const {
    if (ptx::lane_index() == 0) ptx::store_relaxed_sys(&own().epoch, epoch);
  }

  DISTMM_DEVICE bool has_failed() const { return ptx::load_relaxed_sys(&own().failed_epoch) != 0; }

  // On a whole warp: waits until `*word >= epoch` on lanes 0 to ranks - 1, where lane r watches a
  // word that rank r releases. Calls `pause()` between tries. Returns false after a fault, here or
  // elsewhere.
  template <class Pause>
  DISTMM_DEVICE bool wait_for_ranks(const u64* word, u64 epoch, Pause&& pause) const {
    bool waiting = ptx::lane_index() < ranks;
    const auto missing = [&] {
      if (waiting) waiting = ptx::load_acquire_sys(word) < epoch;
      return ptx::warp_ballot(waiting);
    };
    if (!wait(missing, epoch, 1, pause)) return false;
    ptx::warp_sync();  // each lane's acquire precedes every lane's reads
    return true;
  }

  // The same for `count` sets of flags, with one word for each of `Ranks` ranks in each, of which
  // those of the `Senders` ranks from `first_sender` on are awaited. Gives up after `patience`
  // timeouts.
  template <int Ranks, int Senders, class Pause>
  DISTMM_DEVICE bool wait_for_flags(const u64* flags, int count, int first_sender, u64 epoch,
                                    int patience, Pause&& pause) const {
    constexpr int kLoads = Senders > 2 ? 16 : 8;  // in flight on each lane
    const int words = count * Senders;
    int first = 0;  // all before it have come
    const auto missing = [&]() -> u32 {
      DISTMM_NO_UNROLL
      for (; first < words; first += kLoads * kWarpSize) {
        u32 late = 0;
        DISTMM_UNROLL
        for (int i = 0; i < kLoads; ++i) {
          const u32 word = first + i * kWarpSize + ptx::lane_index();
          const u32 sender = first_sender + word % Senders;
          const u64* const flag = flags + i64{word / Senders} * Ranks + sender;
          late |= u32{(word < u32(words) ? ptx::load_relaxed_sys(flag) : epoch) < epoch} << sender;
        }
        if (!ptx::warp_ballot(late)) continue;
        u32 senders = 0;
        DISTMM_NO_UNROLL
        for (int r = first_sender; r < first_sender + Senders; ++r) {
          senders |= u32{ptx::warp_ballot(late >> r & 1) != 0} << r;
        }
        return senders;
      }
      return 0;
    };
    if (!wait(missing, epoch, patience, pause)) return false;
    ptx::fence_acquire_sys();  // the flags precede this lane's reads
    ptx::warp_sync();          // and every other lane's
    return true;
  }

  // On one warp of each block, after the block's `begin`. At least one of them `posts` this call to
  // every rank. Returns whether theirs match it.
  DISTMM_DEVICE bool barrier(u64 epoch, bool posts) const {
    const int lane = ptx::lane_index();
    // One word has the digest, and enough of the epoch to tell it from the last in that place.
    const u64 stamp = signature[0] << 8 | u8(epoch);
    if (posts && lane < ranks) ptx::store_release_sys(header_on(lane, epoch).signature, stamp);
    const Header& theirs = own().headers[epoch % 2][lane % kMaxRanks];
    u64 found = lane < ranks ? ~stamp : stamp;
    const auto missing = [&] {
      if (u8(found) != u8(epoch)) found = ptx::load_acquire_sys(theirs.signature);
      return ptx::warp_ballot(u8(found) != u8(epoch));
    };
    const auto pause = [] { ptx::sleep(40); };
    if (!wait(missing, epoch, 1, pause)) return false;
    const bool differs = ptx::warp_ballot(found != stamp);
    if (differs) [[unlikely]] {
      // Every rank finds the same, so all now tell each other their calls in full.
      if (posts) describe(epoch);
      if (!wait_for_ranks(&theirs.epoch, epoch, pause)) return false;
    }
    return differs || faulted(epoch) ? fail(epoch, differs ? kMismatch : 0) : true;
  }

  // On a whole warp: until `missing()`, a set of ranks that is the same on all lanes, is empty.
  template <class Missing, class Pause>
  DISTMM_DEVICE bool wait(Missing&& missing, u64 epoch, int patience, Pause&& pause) const {
    const int lane = ptx::lane_index();
    u64 start = 0, fault = 0;
    u32 gone = 0;  // known before `missing()` looks, since a rank may send and then exit
    DISTMM_NO_UNROLL
    for (u32 tries = 1; fault == 0; ++tries) {
      const u32 late = missing();
      if (late == 0) [[likely]]
        return true;
      if (late & gone) fault = kDeparted | (late & gone);
      pause();
      if (tries % 64 != 0 || fault != 0) [[likely]]
        continue;
      if (faulted(epoch)) break;
      const u64 departure = late >> lane & 1 ? ptx::load_relaxed_sys(&own().departures[lane]) : 0;
      const u64 now = ptx::nanoseconds();
      if (start == 0 || now < start) start = now;  // the driver may set the clock back
      if (ptx::warp_ballot(now - start > patience * timeout_ns)) fault = late;
      const u64 dead = now - start > kLongWaitNs ? ptx::load_acquire_sys(&report->gone) : 0;
      gone = ptx::warp_ballot((departure != 0 && departure <= epoch) || (dead >> lane & 1));
    }
    return fail(epoch, fault);  // one copy of it, since a kernel has several waits
  }

 private:
  DISTMM_DEVICE Header& header_on(int peer, u64 epoch) const {
    return controls[peer]->headers[epoch % 2][rank];
  }

  DISTMM_DEVICE void describe(u64 epoch) const {
    const int lane = ptx::lane_index();
    DISTMM_NO_UNROLL
    for (int peer = 0; peer < ranks && lane > 0 && lane < kSignatureWords; ++peer) {
      ptx::store_relaxed_sys(&header_on(peer, epoch).signature[lane], signature[lane]);
    }
    ptx::warp_sync();  // the whole signature precedes the release of its epoch
    if (lane < ranks) ptx::store_release_sys(&header_on(lane, epoch).epoch, epoch);
  }

  DISTMM_DEVICE bool faulted(u64 epoch) const {
    const int lane = ptx::lane_index();
    const u64 word = lane < ranks ? ptx::load_relaxed_sys(&own().faults[lane]) : 0;
    return ptx::warp_ballot(word != 0 && word >> kFaultBits <= epoch);
  }

  // Returns false. The rank's first warp to get here records `fault`, which is zero if another rank
  // found it. Every rank finds a mismatch for itself, in the same headers, so that is not passed
  // on.
  DISTMM_DEVICE bool fail(u64 epoch, u64 fault) const {
    const int lane = ptx::lane_index();
    const bool first = lane == 0 && ptx::atomic_cas_relaxed_gpu(&own().failed_epoch, 0, epoch) == 0;
    if (!ptx::warp_ballot(first)) return false;
    if (lane < ranks) {
      if (fault != 0 && (lane == rank || fault != kMismatch)) {
        ptx::store_relaxed_sys(&controls[lane]->faults[rank], epoch << kFaultBits | fault);
      }
      report->faults[lane] = ptx::load_relaxed_sys(&own().faults[lane]);
    }
    DISTMM_NO_UNROLL
    for (int peer = 0; peer < ranks && lane < kSignatureWords; ++peer) {
      report->signatures[peer][lane] =
          ptx::load_relaxed_sys(&own().headers[epoch % 2][peer].signature[lane]);
    }
    ptx::warp_sync();  // the whole report precedes its release
    if (lane == 0) ptx::store_release_sys(&report->ready, 1);
    return false;
  }
};

// A launch of one warp that moves no data: the barrier alone.
DISTMM_DEVICE void barrier_kernel(const Call& call) {
  const u64 epoch = call.begin();
  ptx::warp_sync();
  if (epoch == 0) return;
  call.advance(epoch);
  call.barrier(epoch, true);
}

// A launch of one warp, the rank's last: spares the others a timeout if they call again.
DISTMM_DEVICE void depart_kernel(const Call& call) {
  const int lane = ptx::lane_index();
  if (lane >= call.ranks) return;
  ptx::store_relaxed_sys(&call.controls[lane]->departures[call.rank], call.own().epoch + 1);
}

}  // namespace distmm
