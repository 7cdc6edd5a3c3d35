// The state of the simulated GPUs, and what the runtime's files ask of each other.
#pragma once

#include <bit>
#include <deque>
#include <functional>
#include <map>
#include <queue>
#include <random>
#include <string>
#include <utility>

#include "causality.hpp"
#include "fiber.hpp"
#include "races.hpp"

namespace model {

constexpr int kLanes = 32;
// Where dynamic shared memory starts in a block's window, after the system's share.
constexpr u32 kSharedStart = 1024;
constexpr u32 kMostStaticBytes = 48 * 1024;

struct Warp;
struct Block;
struct Launch;
struct Mbarrier;
struct BulkGroups;    // tma.cpp
struct MmaGroups;     // wgmma.cpp
struct TensorMemory;  // tensor_memory.hpp
struct TensorMmas;    // tcgen05_mma.cpp

// What an acquire of a word synchronises with.
struct Release {
  View view;
  Scope scope = Scope::system;
  int rank = 0, block = 0;
};

struct Thread {
  Warp* warp;
  Block* block;
  int index;
  Fiber* fiber;
  View view;
  const void* pc = nullptr;        // of its latest instruction
  const char* wait = "its start";  // what it is suspended on
  Mbarrier* mbarrier = nullptr;    // if that is one
  const void* operands = nullptr;  // of a warp-level instruction
  u32 result = 0;
  Stamp fenced_inits;
  std::map<const void*, Release> observed;  // by relaxed loads, for a later fence to acquire
  std::shared_ptr<BulkGroups> bulk;
  std::shared_ptr<TensorMmas> tensor_mmas;
  View tensor_fence;   // at its last tcgen05.fence::after_thread_sync
  Stamp tensor_loads;  // those that it has waited for
  bool waited_for_last_launch = false;

  u32 bit() const { return 1u << index % kLanes; }
};

// Runs once all the lanes have reached an instruction. It wakes them, or has that done later.
using Completion = void (*)(Warp&, u32 lanes);

struct Warp {
  struct Meeting {
    Completion complete;
    u32 mask, arrived;
  };

  Block* block;
  Thread* lanes;
  u32 pace;  // the most nanoseconds from one instruction to the next
  u32 live = 0, ready = 0, asleep = 0;
  std::vector<Meeting> meetings;
  std::shared_ptr<MmaGroups> mma;
  Stamp tensor_loads;  // each wait is one step of their time

  template <class Visit>
  void for_each(u32 mask, Visit&& visit) {
    for (; mask != 0; mask &= mask - 1) visit(lanes[std::countr_zero(mask)]);
  }
};

// One of a block's sixteen, or a cluster's.
struct Barrier {
  u32 threads = kWholeBlock;
  std::vector<Warp*> warps;
  Union released;
};

struct Mbarrier {
  Block* block;
  u32 address;
  u32 expected, pending;
  int bytes = 0;
  u32 phase = 0;
  bool observed = true;    // whether a wait has seen the last phase complete
  bool committed = false;  // whether a tcgen05.commit has arrived since
  u32 actor;               // stands for the copies that it tracks; a phase is one step of its time
  Stamp init, fenced_init;
  Union released;  // in this phase
  View completed;  // in the last
  std::vector<Thread*> waiters;
};

struct Block {
  struct alignas(1024) Page {
    u8 bytes[1024];
  };

  Launch* launch;
  int index;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  int live_warps;
  std::vector<Page> pages;  // dynamic shared memory, then static
  std::map<const void*, u32> static_offsets;
  ProxyFences fences;
  std::unique_ptr<Region> region;
  Barrier barriers[16];
  Barrier cluster_barrier;  // in a cluster's first block
  std::map<u32, Mbarrier> mbarriers;
  std::shared_ptr<TensorMemory> tensor_memory;
  bool started = false;
  int copies_in_flight = 0;  // or MMAs or commits, that have yet to use its shared memory

  u8* shared() { return reinterpret_cast<u8*>(pages.data()); }
  // The offset of an object that must lie in this block's shared memory.
  u32 offset_of(const void* pointer, size_t bytes);
  Block& in_cluster(u32 rank);
};

struct Launch {
  void (*entry)(const void* const* parameters);
  int rank, grid, threads, cluster, shared_bytes;
  u64 delay;
  int places;                           // for blocks, that are free now
  u64 held_ns;                          // until there are places for all; zero for never
  bool early;                           // it may start before the last launch has ended
  View host;                            // when it was queued
  std::vector<Block::Page> parameters;  // a page of their addresses, then their values
  std::deque<Block> blocks;
  std::vector<int> waiting;  // the first block of each cluster that has no place yet
  int live_blocks;
  u64 started;
  std::vector<u32> async_actors;
  int cta_group = 0;  // of its tcgen05 instructions

  u32 new_async_actor(const char* role, const Block& block, int index);
};

// A GPU with one stream.
struct Gpu {
  std::deque<Launch> queue;
  u32 pace;
  View view;
  std::map<std::pair<int, int>, Stamp> threads;  // by block and index; actors outlive a launch
};

// A word that strong accesses use.
struct Word {
  struct Store {
    u64 value;
    int bytes;
    Stamp stamp;
    Release release;
  };
  Release release;
  std::deque<Store> in_flight;
  u64 landed = 0;
};

struct Machine {
  struct Event {
    u64 time, order;
    std::function<void()> action;
    bool operator<(const Event& o) const {
      return time != o.time ? time > o.time : order > o.order;
    }
  };
  struct Actor {
    const char* role;
    int rank, block, index;
  };

  std::mt19937_64 random;
  u64 now = 1'000'000;
  u64 clock_lag = 0;  // of %globaltimer behind that
  u64 events_made = 0;
  std::priority_queue<Event> events;
  int stalls = 0;  // times that nothing could run, since an mbarrier last completed a phase
  std::map<int, Gpu> gpus;
  View host;
  std::vector<Actor> actors{{"the host", 0, 0, 0}};
  size_t fibers_taken = 0;
  std::vector<Fiber*> free_fibers;
  ProxyFences fences;
  std::map<const void*, Region, std::greater<>> allocations;
  std::map<const void*, Word> words;
  std::vector<u64> mma_log;
  u32 filled_bytes = 0;  // with zeros, by loads that reach outside their tensors
};

inline std::unique_ptr<Machine> machine;
inline Thread* running;

// The thread that called the enclosing function, which must be one of instructions.hpp.
[[gnu::always_inline]] inline Thread& caller() {
  running->pc = __builtin_return_address(0);
  return *running;
}

// scheduler.cpp
u64 latency();  // mostly short, now and then very long
void after(u64 ns, std::function<void()> action);
void wake(Warp& warp, u32 lanes);
void suspend(Thread& thread, const char* wait);
void yield(Thread& thread);
void pause(Thread& thread, u64 ns, const char* wait);

// reports.cpp
[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);
std::string name(u32 actor);
std::string locate(const void* pc);
std::string waits();
[[noreturn]] void fail(const std::string& message);
[[noreturn]] void undefined(const Thread& thread, const std::string& what);
void require_last_launch_ended(const Thread& thread);  // before it touches global memory
// Runs `body`. Returns the message of its failure, or null.
const char* attempt(const std::function<void()>& body);

// memory.cpp
bool is_mapped(const void* address);
void touch_global(const void* address, size_t bytes, const View& before, const Access& access);
void land_stores_known_to(const View& view);

// barriers.cpp
void converge(Thread& thread, const char* wait, u32 mask, Completion complete);
void leave_barriers(Thread& exited);

// mbarrier.cpp
Mbarrier& mbarrier_at(Thread& user, Block& block, u32 offset);
void arrive_on(Mbarrier& barrier, const Thread& thread, const View& released, u32 expected_bytes);
void complete_bytes(Mbarrier& barrier, u32 bytes);
bool time_out_try_waits();

// tma.cpp
void land_bulk_stores(Thread& thread);

// tensor_memory.cpp
void check_tcgen05_is_finished(Thread& last);

// Where a swizzle whose pattern spans `span` bytes puts a shared-memory address.
constexpr u32 swizzled(u32 address, u32 span) { return address ^ (address >> 3 & (span - 16)); }

}  // namespace model
