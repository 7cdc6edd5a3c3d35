// Runs launches in virtual time. The seed sets the speed of each GPU, block and warp, the order of
// a warp's lanes, and every latency.
#include "machine.hpp"

namespace model {
namespace {

constexpr int kMostStalls = 16;
constexpr u64 kMostEvents = 5'000'000;

u32 power_of_two(int most) { return 1u << machine->random() % (most + 1); }

u32 new_actor(const char* role, int rank, int block, int index) {
  machine->actors.push_back({role, rank, block, index});
  return machine->actors.size() - 1;
}

void start(Gpu& gpu);

// CUDA promises no order among the clusters that wait for places.
void place_clusters(Launch& launch) {
  for (; !launch.waiting.empty() && launch.places >= launch.cluster; launch.waiting.pop_back()) {
    launch.places -= launch.cluster;
    std::swap(launch.waiting[machine->random() % launch.waiting.size()], launch.waiting.back());
    for (int i = 0; i < launch.cluster; ++i) {
      after(latency(), [&block = launch.blocks[launch.waiting.back() + i]] {
        block.started = true;
        for (Warp& warp : block.warps) wake(warp, warp.live);
      });
    }
  }
}

// The end of a launch orders all that it did, through any proxy, before the next.
void finish(Gpu& gpu) {
  Launch& launch = gpu.queue.front();
  Union all;
  for (Block& block : launch.blocks) {
    for (Thread& thread : block.threads) {
      land_bulk_stores(thread);
      all.add(thread.view.release());
      gpu.threads[{block.index, thread.index}] = thread.view.self;
      machine->free_fibers.push_back(thread.fiber);
    }
    auto& words = machine->words;
    words.erase(words.lower_bound(block.shared()),
                words.lower_bound(block.shared() + block.region->size()));
  }
  for (u32 actor : launch.async_actors) all.add(Stamp{actor, ~0u});
  gpu.view = {all.take(), {gpu.view.self.actor, gpu.view.self.time + 1}};
  machine->fences.add(gpu.view);
  gpu.queue.pop_front();
  if (!gpu.queue.empty()) start(gpu);
}

void run_thread() {
  Thread& thread = *running;
  Block& block = *thread.block;
  Launch& launch = *block.launch;
  launch.entry(reinterpret_cast<const void* const*>(launch.parameters.data()));
  thread.warp->live &= ~thread.bit();
  block.live_warps -= thread.warp->live == 0;
  leave_barriers(thread);
  if (block.live_warps == 0) {
    if (block.copies_in_flight != 0) undefined(thread, "its block exits under a copy or an MMA");
    check_tcgen05_is_finished(thread);
    ++launch.places;
    place_clusters(launch);
    if (--launch.live_blocks == 0) after(0, [&gpu = machine->gpus[launch.rank]] { finish(gpu); });
  }
  suspend(thread, nullptr);
}

Fiber* take_fiber() {
  static std::deque<Fiber> made;  // for every machine of this process
  if (machine->free_fibers.empty()) {
    if (machine->fibers_taken == made.size()) made.emplace_back(run_thread);
    machine->free_fibers.push_back(&made[machine->fibers_taken++]);
  }
  Fiber* fiber = machine->free_fibers.back();
  machine->free_fibers.pop_back();
  fiber->rewind();
  return fiber;
}

void add_block(Gpu& gpu, Launch& launch, const Clock& seen) {
  Block& block = launch.blocks.emplace_back();
  block.launch = &launch;
  block.index = launch.blocks.size() - 1;
  block.pages.resize((launch.shared_bytes + kMostStaticBytes + 1023) / 1024);
  std::fill_n(block.shared(), block.pages.size() * 1024, 0xff);  // NaN in every format
  block.region = std::make_unique<Region>(block.shared(), launch.shared_bytes, block.fences);
  block.threads.resize(launch.threads);
  block.warps.resize(block.live_warps = (launch.threads + kLanes - 1) / kLanes);
  const u32 pace = gpu.pace * power_of_two(3);
  for (int i = 0; i < launch.threads; ++i) {
    Warp& warp = block.warps[i / kLanes];
    if (i % kLanes == 0) warp = {&block, &block.threads[i], pace * power_of_two(4)};
    Stamp& stamp = gpu.threads[{block.index, i}];
    if (stamp.time == 0) stamp = {new_actor("thread", launch.rank, block.index, i), 1};
    block.threads[i] = {&warp, &block, i, take_fiber(), {seen, stamp}};
    warp.live |= block.threads[i].bit();
  }
  if (block.index % launch.cluster == 0) launch.waiting.push_back(block.index);
}

void start(Gpu& gpu) {
  after(gpu.queue.front().delay, [&gpu] {
    Launch& launch = gpu.queue.front();
    launch.started = machine->now;
    launch.live_blocks = launch.grid;
    Union before;
    before.add(gpu.view);
    before.add(launch.host);
    const Clock seen = before.take();
    for (int i = 0; i < launch.grid; ++i) add_block(gpu, launch, seen);
    place_clusters(launch);
    if (launch.held_ns == 0) return;
    after(launch.held_ns, [&gpu, started = launch.started] {
      if (gpu.queue.empty() || gpu.queue.front().started != started) return;
      gpu.queue.front().places = gpu.queue.front().grid;
      place_clusters(gpu.queue.front());
    });
  });
}

// Each ready lane runs up to its next instruction that can wait.
void run_warp(Warp& warp) {
  const u32 lanes = std::exchange(warp.ready, 0);
  const u32 order = machine->random() % kLanes;
  for (u32 i = 0; i < kLanes; ++i) {
    if (!(lanes >> (i ^ order) & 1)) continue;
    running = &warp.lanes[i ^ order];
    running->fiber->resume();
  }
  running = nullptr;
}

void run_until(const std::function<bool()>& done) {
  for (u64 count = 0; !done(); ++count) {
    if (count == kMostEvents) fail("livelock:" + waits());
    if (machine->events.empty() && (++machine->stalls > kMostStalls || !time_out_try_waits())) {
      fail("deadlock:" + waits());
    }
    const Machine::Event event = machine->events.top();
    machine->events.pop();
    machine->now = event.time;
    event.action();
  }
}

}  // namespace

u64 latency() { return machine->random() % (power_of_two(10) * 16); }

void after(u64 ns, std::function<void()> action) {
  machine->events.push({machine->now + ns, machine->events_made++, std::move(action)});
}

void wake(Warp& warp, u32 lanes) {
  if (warp.ready == 0) after(1 + machine->random() % warp.pace, [&warp] { run_warp(warp); });
  warp.ready |= lanes;
}

void suspend(Thread& thread, const char* wait) {
  thread.wait = wait;
  thread.fiber->suspend();
}

void yield(Thread& thread) {
  wake(*thread.warp, thread.bit());
  suspend(thread, "its turn");
}

// Lanes that pause together wake together.
void pause(Thread& thread, u64 ns, const char* wait) {
  Warp& warp = *thread.warp;
  if (warp.asleep == 0) after(ns, [&warp] { wake(warp, std::exchange(warp.asleep, 0)); });
  warp.asleep |= thread.bit();
  suspend(thread, wait);
}

u32 Launch::new_async_actor(const char* role, const Block& block, int index) {
  return async_actors.emplace_back(new_actor(role, rank, block.index, index));
}

u32 thread_index() { return running->index; }
u32 block_threads() { return running->block->launch->threads; }
u32 block_index() { return running->block->index; }
u32 grid_blocks() { return running->block->launch->grid; }
void* shared_memory() { return running->block->shared(); }
u64 nanoseconds() { return machine->now; }
u64 globaltimer() { return machine->now - machine->clock_lag; }
void trap() { undefined(caller(), "trap"); }

// Launches don't overlap here. A thread only has to act as if they did.
void wait_for_last_launch() { caller().waited_for_last_launch = true; }
void require_last_launch_ended(const Thread& thread) {
  if (thread.block->launch->early && !thread.waited_for_last_launch) {
    undefined(thread, "global memory is touched while the last launch may still be running");
  }
}

// A thread may be held up for any time. Sleeps that grow with the launch's age reach a timeout of
// minutes in about a thousand polls.
void nanosleep(u32 ns) {
  Thread& thread = caller();
  pause(thread, ns + (machine->now - thread.block->launch->started) / 32, "nanosleep");
}

// What machine.py calls.
#pragma GCC visibility push(default)
extern "C" {

void model_reset(u64 seed) {
  machine = std::make_unique<Machine>();
  machine->random.seed(seed);
}

u64 model_now() { return machine->now; }
void model_set_clock_back(u64 ns) { machine->clock_lag += ns; }

// Queues a launch, to start `delay` ns after the GPU's last one ends.
void model_launch(int rank, void (*entry)(const void* const*), int grid, int threads, int cluster,
                  int shared_bytes, u64 delay, int places, u64 held_ns, int early, int count,
                  const void* const* parameters, const int* sizes) {
  const auto [found, is_new] = machine->gpus.try_emplace(rank);
  Gpu& gpu = found->second;
  if (is_new) {
    gpu.pace = power_of_two(3);
    gpu.view.self = {new_actor("stream", rank, 0, 0), 1};
  }
  Launch& launch =
      gpu.queue.emplace_back(Launch{entry, rank, grid, threads, cluster, shared_bytes, delay,
                                    places, held_ns, bool(early), machine->host});
  std::vector<int> first_pages{1};
  for (int i = 0; i < count; ++i) first_pages.push_back(first_pages[i] + (sizes[i] + 1023) / 1024);
  launch.parameters.resize(first_pages.back());
  auto* const addresses = reinterpret_cast<void**>(launch.parameters.data());
  for (int i = 0; i < count; ++i) {
    addresses[i] = std::memcpy(&launch.parameters[first_pages[i]], parameters[i], sizes[i]);
  }
  if (gpu.queue.size() == 1) start(gpu);
}

// Waits for one GPU, or for all if `rank` is negative.
const char* model_synchronize(int rank) {
  return attempt([&] {
    for (auto& [index, gpu] : machine->gpus) {
      if (rank >= 0 && index != rank) continue;
      run_until([&] { return gpu.queue.empty(); });
      machine->host.acquire(gpu.view);
    }
    land_stores_known_to(machine->host);
  });
}

const char* model_run_for(u64 ns) {
  return attempt([&] {
    bool over = false;
    after(ns, [&] { over = true; });
    run_until([&] { return over; });
  });
}
}
#pragma GCC visibility pop

}  // namespace model
