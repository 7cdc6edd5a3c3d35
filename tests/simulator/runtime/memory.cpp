// Loads, stores and atomics through the generic proxy.
//
// A weak access happens at once, and races.cpp objects if that could matter. A strong store lands
// after a latency, or when a load that it precedes needs it.
#include "machine.hpp"

namespace model {
namespace {

void land_oldest(const void* address, Word& word) {
  const Word::Store& store = word.in_flight.front();
  std::memcpy(const_cast<void*>(address), &store.value, store.bytes);
  word.release = store.release;
  word.in_flight.pop_front();
  ++word.landed;
}

void land_known(const void* address, Word& word, const View& view) {
  const auto known = [&](const Word::Store& store) { return view.knows(store.stamp); };
  while (std::any_of(word.in_flight.begin(), word.in_flight.end(), known)) {
    land_oldest(address, word);
  }
}

void touch(Thread& thread, const void* address, size_t bytes, bool write, bool strong) {
  const Access access{thread.view.self, thread.pc, write, strong};
  if (Region& shared = *thread.block->region; shared.holds(address, bytes)) {
    shared.touch(address, bytes, thread.view, access);
  } else {
    require_last_launch_ended(thread);
    touch_global(address, bytes, thread.view, access);
  }
}

void weak_access(Thread& thread, const void* address, size_t bytes, bool write) {
  if (thread.fiber->holds(address)) return;
  const auto& parameters = thread.block->launch->parameters;
  const size_t offset = uintptr_t(address) - uintptr_t(parameters.data());
  if (!write && offset < parameters.size() * sizeof(Block::Page)) return;
  touch(thread, address, bytes, write, false);
  const void* const end = static_cast<const u8*>(address) + bytes;
  auto& words = machine->words;
  for (auto word = words.lower_bound(address); word != words.end() && word->first < end; ++word) {
    land_known(word->first, word->second, thread.view);
  }
}

Word& strong_access(Thread& thread, const void* address, int bytes, bool write) {
  if (uintptr_t(address) % bytes != 0) undefined(thread, "misaligned access");
  yield(thread);
  touch(thread, address, bytes, write, true);
  return machine->words[address];
}

// A release and an acquire synchronise only if each is within the other's scope.
void acquire(Thread& thread, const Release& release, Order order, Scope scope) {
  if (order != Order::acquire && order != Order::acq_rel) return;
  const Block& block = *thread.block;
  const Scope apart = release.rank != block.launch->rank ? Scope::system
                      : release.block != block.index     ? Scope::gpu
                                                         : Scope::block;
  if (std::min(scope, release.scope) >= apart) thread.view.acquire(release.view);
}

Release release(Thread& thread, Order order, Scope scope) {
  if (order != Order::release && order != Order::acq_rel) return {};
  return {thread.view.release(), scope, thread.block->launch->rank, thread.block->index};
}

template <class Update>
u64 atomic(Thread& thread, void* address, int bytes, Order order, Scope scope, Update update) {
  Word& word = strong_access(thread, address, bytes, true);
  while (!word.in_flight.empty()) land_oldest(address, word);
  u64 old = 0;
  std::memcpy(&old, address, bytes);
  const u64 value = update(old);
  std::memcpy(address, &value, bytes);
  acquire(thread, word.release, order, scope);
  // An atomic passes on the release that it read from.
  if (Release own = release(thread, order, scope); own.view.self.time != 0) {
    own.view.acquire(word.release.view);
    word.release = own;
  }
  return old;
}

}  // namespace

bool is_mapped(const void* address) {
  const auto found = machine->allocations.lower_bound(address);
  return found != machine->allocations.end() && found->second.holds(address, 1);
}

void touch_global(const void* address, size_t bytes, const View& before, const Access& access) {
  const auto found = machine->allocations.lower_bound(address);
  if (found == machine->allocations.end() || !found->second.holds(address, bytes)) {
    fail(text("out of bounds: a %s of %zu bytes by %s at %s", access.write ? "write" : "read",
              bytes, name(access.stamp.actor).c_str(), locate(access.pc).c_str()));
  }
  found->second.touch(address, bytes, before, access);
}

void land_stores_known_to(const View& view) {
  for (auto& [address, word] : machine->words) land_known(address, word, view);
}

u32 Block::offset_of(const void* pointer, size_t bytes) {
  if (!region->holds(pointer, bytes)) undefined(*running, "out of bounds of shared memory");
  return static_cast<const u8*>(pointer) - shared();
}

Block& Block::in_cluster(u32 rank) {
  if (rank >= u32(launch->cluster)) undefined(*running, text("a cluster has no block %u", rank));
  return launch->blocks[index - index % launch->cluster + rank];
}

void* static_shared(const void* variable, u32 bytes) {
  Thread& thread = caller();
  Block& block = *thread.block;
  const u32 next = (block.region->size() + 15) / 16 * 16;
  const auto [entry, is_new] = block.static_offsets.try_emplace(variable, next);
  if (is_new) {
    if (next + bytes > block.launch->shared_bytes + kMostStaticBytes) {
      undefined(thread, "too much static shared memory");
    }
    block.region->resize(next + bytes);
  }
  return block.shared() + entry->second;
}

// The upper bits name the block within its cluster.
u32 shared_address(const void* pointer) {
  Block& block = *caller().block;
  return (block.index % block.launch->cluster << 24) + kSharedStart + block.offset_of(pointer, 1);
}

u64 load(const void* address, int bytes, Order order, Scope scope) {
  Thread& thread = caller();
  Word& word = strong_access(thread, address, bytes, false);
  land_known(address, word, thread.view);
  acquire(thread, word.release, order, scope);
  if (order == Order::relaxed && scope == Scope::system && word.release.view.self.time != 0) {
    thread.observed[address] = word.release;
  }
  u64 value = 0;
  std::memcpy(&value, address, bytes);
  return value;
}

void store(void* address, int bytes, u64 value, Order order, Scope scope) {
  Thread& thread = caller();
  Word& word = strong_access(thread, address, bytes, true);
  const Stamp stamp = thread.view.self;
  word.in_flight.push_back({value, bytes, stamp, release(thread, order, scope)});
  const u64 number = word.landed + word.in_flight.size();
  const auto land = [address, number, &word] {
    while (word.landed < number) land_oldest(address, word);
  };
  // Shared memory may be gone by the time that a late store lands.
  thread.block->region->holds(address, bytes) ? land() : after(latency(), land);
}

u64 atomic_add(void* address, int bytes, u64 value, Order order, Scope scope) {
  return atomic(caller(), address, bytes, order, scope, [&](u64 old) { return old + value; });
}

u64 atomic_cas(void* address, int bytes, u64 expected, u64 value, Order order, Scope scope) {
  return atomic(caller(), address, bytes, order, scope,
                [&](u64 old) { return old == expected ? value : old; });
}

void fence_acquire(Scope scope) {
  Thread& thread = caller();
  for (const auto& [address, release] : thread.observed) {
    acquire(thread, release, Order::acquire, scope);
  }
  thread.observed.clear();
}

void fence_proxy_async(Space space) {
  Thread& thread = caller();
  (space == Space::shared ? thread.block->fences : machine->fences).add(thread.view.release());
}

#pragma GCC visibility push(default)
extern "C" {

// What machine.py calls.
void model_map(const void* base, size_t bytes) {
  machine->allocations.try_emplace(base, base, bytes, machine->fences);
}
void model_unmap(const void* base) { machine->allocations.erase(base); }
void model_allow_races(const void* base) { machine->allocations.at(base).races_allowed = true; }

// What g++ calls in code built with -fsanitize=thread,alignment, in place of its own libraries.
#define MODEL_HOOKS(bytes)                                                       \
  void __tsan_read##bytes(void* at) { weak_access(caller(), at, bytes, false); } \
  void __tsan_write##bytes(void* at) { weak_access(caller(), at, bytes, true); }
MODEL_HOOKS(1)
MODEL_HOOKS(2)
MODEL_HOOKS(4)
MODEL_HOOKS(8)
MODEL_HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { weak_access(caller(), at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { weak_access(caller(), at, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1_abort(void*, void*) {
  undefined(caller(), "misaligned access");
}
}
#pragma GCC visibility pop

}  // namespace model
