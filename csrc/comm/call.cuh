// What every collective launch does: take an epoch, meet the other ranks, wait within a bound, and
// report a fault. docs/architecture.md tells the protocol.
#pragma once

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

// A fault word is zero, kMismatch, or the set of ranks that a wait gave up on: with kDeparted if
// they had closed their groups, else after the timeout. The host sets other bits to end a launch.
constexpr u64 kMismatch = u64{1} << 32;
constexpr u64 kDeparted = u64{1} << 33;

// Each rank has one, mapped by all. Entry r of an array is written by rank r alone.
struct Control {
  Header headers[2][kMaxRanks];  // by the epoch's parity
  u64 faults[kMaxRanks];
  u64 departures[kMaxRanks];  // zero, or the first epoch that a closed rank will not serve
  u64 probes[kMaxRanks];      // the host proves each link with these
  // Private to the rank. The first two change only as a launch ends, so its blocks agree on them.
  u64 epoch;  // of the last launch
  u64 stopped;
  u64 blocks_done;
};

// In host memory, so that the host can see a fault without waiting for the GPU.
struct Report {
  u64 ready;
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

  // On a whole warp: waits until `*word >= epoch` on lanes 0 to ranks - 1, where lane r watches a
  // word that rank r releases. Returns false after a fault, here or elsewhere.
  DISTMM_DEVICE bool wait_for_ranks(const u64* word, u64 epoch) const {
    const int lane = ptx::lane_index();
    bool waiting = lane < ranks;
    u64 start = 0;
    for (u32 tries = 1;; ++tries) {
      if (waiting) waiting = ptx::load_acquire_sys(word) < epoch;
      const u32 missing = ptx::warp_ballot(waiting);
      if (missing == 0) break;
      ptx::sleep(lesser(tries, 16u) * 16);
      if (tries % 64 != 0) continue;
      if (faulted()) return false;
      const u64 departure = waiting ? ptx::load_relaxed_sys(&own().departures[lane]) : 0;
      if (const u32 gone = ptx::warp_ballot(departure != 0 && departure <= epoch)) {
        raise(kDeparted | gone);
        return false;
      }
      const u64 now = ptx::nanoseconds();
      if (start == 0) start = now;
      if (ptx::warp_ballot(now - start > timeout_ns)) {
        raise(missing);
        return false;
      }
    }
    ptx::warp_sync();  // each lane's acquire precedes every lane's reads
    return true;
  }

  // On one warp of the launch: posts this call to every rank, and compares theirs with it.
  DISTMM_DEVICE void meet(u64 epoch) const {
    const int lane = ptx::lane_index();
    if (lane < kSignatureWords) {
      for (int peer = 0; peer < ranks; ++peer) {
        Header& header = controls[peer]->headers[epoch % 2][rank];
        ptx::store_relaxed_sys(&header.signature[lane], signature[lane]);
      }
    }
    ptx::warp_sync();  // the whole signature precedes the release of its epoch
    if (lane < ranks)
      ptx::store_release_sys(&controls[lane]->headers[epoch % 2][rank].epoch, epoch);

    const Header& theirs = own().headers[epoch % 2][lane % kMaxRanks];
    if (!wait_for_ranks(&theirs.epoch, epoch)) return;
    const bool differs = lane < ranks && ptx::load_relaxed_sys(theirs.signature) != signature[0];
    if (ptx::warp_ballot(differs)) raise(kMismatch);
  }

  // On every thread of the launch, last. Returns true in one block if the call failed: the last to
  // get here, whose writes therefore follow all others.
  DISTMM_DEVICE bool finish(u64 epoch) const {
    ptx::block_sync();  // the block's writes precede its count
    bool failed = false;
    if (ptx::warp_index() == 0 && is_last_block()) {
      failed = faulted();
      if (failed) write_report(epoch);
      if (ptx::lane_index() == 0) {
        own().blocks_done = 0;
        own().epoch = epoch;
        own().stopped = failed;
      }
    }
    return ptx::block_sync_any(failed);
  }

 private:
  DISTMM_DEVICE bool faulted() const {
    const int lane = ptx::lane_index();
    return ptx::warp_ballot(lane < ranks && ptx::load_relaxed_sys(&own().faults[lane]) != 0);
  }

  // Keeps this rank's first fault. Every rank finds a mismatch for itself, in the same headers, so
  // that is not passed on.
  DISTMM_DEVICE void raise(u64 fault) const {
    if (ptx::lane_index() == 0 && ptx::atomic_cas_relaxed_gpu(&own().faults[rank], 0, fault) == 0 &&
        fault != kMismatch) {
      for (int peer = 0; peer < ranks; ++peer) {
        if (peer != rank) ptx::store_relaxed_sys(&controls[peer]->faults[rank], fault);
      }
    }
    ptx::warp_sync();
  }

  DISTMM_DEVICE bool is_last_block() const {
    const bool last = ptx::lane_index() == 0 &&
                      ptx::atomic_add_acq_rel_gpu(&own().blocks_done, 1) + 1 == ptx::grid_blocks();
    ptx::warp_sync();  // lane 0's acquire precedes every lane's reads
    return ptx::warp_ballot(last);
  }

  DISTMM_DEVICE void write_report(u64 epoch) const {
    const int lane = ptx::lane_index();
    if (lane < ranks) report->faults[lane] = ptx::load_relaxed_sys(&own().faults[lane]);
    for (int peer = 0; peer < ranks && lane < kSignatureWords; ++peer) {
      report->signatures[peer][lane] =
          ptx::load_relaxed_sys(&own().headers[epoch % 2][peer].signature[lane]);
    }
    ptx::warp_sync();  // the whole report precedes its release
    if (lane == 0) ptx::store_release_sys(&report->ready, 1);
  }
};

// A launch of one warp that moves no data: the barrier alone.
DISTMM_DEVICE void meet_kernel(const Call& call) {
  if (call.own().stopped) return;
  const u64 epoch = call.own().epoch + 1;
  call.meet(epoch);
  call.finish(epoch);
}

// A launch of one warp, the rank's last: spares the others a timeout if they call again.
DISTMM_DEVICE void depart_kernel(const Call& call) {
  const int lane = ptx::lane_index();
  if (lane >= call.ranks) return;
  ptx::store_relaxed_sys(&call.controls[lane]->departures[call.rank], call.own().epoch + 1);
}

}  // namespace distmm
