// Tiled tensor copies. A load lands after a latency. A store reads its source only when a wait
// demands it, and writes only at a wait for the writes or at the end of the launch.
#include "machine.hpp"

namespace model {
namespace {

// Fills the 128 opaque bytes of a CUtensorMap.
struct TiledMap {
  static constexpr u64 kMagic = 0x70614d64656c6954;
  u64 magic;
  u8* base;
  u64 sizes[5], strides[5];
  u16 box[5];
  u16 dimensions, span;  // the swizzle's, or 16 for none

  u32 line_bytes() const { return box[0] * strides[0]; }
  u32 lines() const { return box[1] * box[2] * box[3] * box[4]; }
  // In shared memory, where a swizzled line takes the whole span however short it is.
  u32 pitch() const { return std::max<u32>(line_bytes(), span); }
};
static_assert(sizeof(TiledMap) <= 128);

struct Copy {
  TiledMap map;
  Coordinates box;
  u32 offset;  // in shared memory
  View before;
  const void* pc;

  // Calls `visit(offset in shared memory, global address, bytes in bounds)` for each 16 bytes.
  template <class Visit>
  void for_each_unit(Visit&& visit) const {
    const long long row_bytes = map.sizes[0] * map.strides[0];
    for (u32 line = 0; line < map.lines(); ++line) {
      u8* row = map.base;
      bool inside = true;
      for (u32 d = 1, rest = line; d < map.dimensions; rest /= map.box[d++]) {
        const long long at = box.at[d] + int(rest % map.box[d]);
        inside &= at >= 0 && u64(at) < map.sizes[d];
        row += at * map.strides[d];
      }
      for (u32 byte = 0; byte < map.line_bytes(); byte += 16) {
        const long long x = box.at[0] * static_cast<long long>(map.strides[0]) + byte;
        const u32 address = kSharedStart + offset + line * map.pitch() + byte;
        visit(swizzled(address, map.span) - kSharedStart, row + x,
              inside && x >= 0 ? std::clamp(row_bytes - x, 0ll, 16ll) : 0);
      }
    }
  }
};

TiledMap read_map(Thread& thread, const void* opaque) {
  if (uintptr_t(opaque) % 64 != 0) undefined(thread, "misaligned tensor map");
  if (thread.fiber->holds(opaque)) undefined(thread, "a tensor map in local memory");
  TiledMap map;
  std::memcpy(&map, opaque, sizeof(map));
  if (map.magic != TiledMap::kMagic) undefined(thread, "a tensor map that was never encoded");
  return map;
}

Copy issue(Thread& thread, const void* opaque, const void* shared, Coordinates box) {
  require_last_launch_ended(thread);
  const TiledMap map = read_map(thread, opaque);
  if (box.count != map.dimensions) undefined(thread, "the tensor map has other dimensions");
  if (box.at[0] * map.strides[0] % 16 != 0) undefined(thread, "a box must start on 16 bytes");
  const u32 offset = thread.block->offset_of(shared, map.lines() * map.pitch());
  if (offset % 128 != 0) undefined(thread, "a box in shared memory must start on 128 bytes");
  return {map, box, offset, thread.view.release(), thread.pc};
}

void load_into(Thread& thread, Block& block, const Copy& copy, Block& signalled, void* object) {
  // On an H100, a load that is clipped then faults.
  if (!is_mapped(copy.map.base)) undefined(thread, "a load's tensor map starts in no allocation");
  Mbarrier& barrier = mbarrier_at(thread, signalled, thread.block->offset_of(object, 8));
  ++block.copies_in_flight;
  ++signalled.copies_in_flight;
  after(latency(), [&block, &barrier, copy] {
    const Stamp stamp{barrier.actor, barrier.phase + 1};
    copy.for_each_unit([&](u32 offset, const u8* from, size_t bytes) {
      u8* const to = block.shared() + offset;
      block.region->touch(to, 16, copy.before, {stamp, copy.pc, true, false, true});
      std::memset(to, 0, 16);
      machine->filled_bytes += 16 - bytes;
      if (bytes == 0) return;
      touch_global(from, bytes, copy.before, {stamp, copy.pc, false, false, true});
      std::memcpy(to, from, bytes);
    });
    --block.copies_in_flight;
    --barrier.block->copies_in_flight;
    complete_bytes(barrier, copy.map.lines() * copy.map.line_bytes());
  });
}

}  // namespace

// One thread's stores. A group's number is its time, for the reads and for the writes.
struct BulkGroups {
  struct Store {
    Copy copy;
    u32 group;
    std::vector<u8> data;  // empty until read
  };

  u32 reader, writer;
  u32 committed = 0;
  std::deque<Store> stores;

  static BulkGroups& of(Thread& thread) {
    if (!thread.bulk) {
      const auto actor = [&] {
        Block& block = *thread.block;
        return block.launch->new_async_actor("a TMA store of thread", block, thread.index);
      };
      thread.bulk = std::make_shared<BulkGroups>(BulkGroups{actor(), actor()});
    }
    return *thread.bulk;
  }

  void read_through(u32 group, Block& block) {
    for (Store& store : stores) {
      if (store.group > group || !store.data.empty()) continue;
      const Access access{{reader, store.group}, store.copy.pc, false, false, true};
      store.copy.for_each_unit([&](u32 offset, u8*, size_t bytes) {
        const u8* const from = block.shared() + offset;
        block.region->touch(from, bytes, store.copy.before, access);
        store.data.insert(store.data.end(), from, from + 16);
      });
      --block.copies_in_flight;
    }
  }

  void write_through(u32 group) {
    for (; !stores.empty() && stores.front().group <= group; stores.pop_front()) {
      const Store& store = stores.front();
      const Access access{{writer, store.group}, store.copy.pc, true, false, true};
      size_t unit = 0;
      store.copy.for_each_unit([&](u32, u8* to, size_t bytes) {
        const u8* const from = &store.data[16 * unit++];
        if (bytes == 0) return;
        touch_global(to, bytes, store.copy.before, access);
        std::memcpy(to, from, bytes);
      });
    }
  }
};

void land_bulk_stores(Thread& thread) {
  if (thread.bulk) thread.bulk->write_through(~0u);
}

void prefetch_tensor_map(const void* map) { read_map(caller(), map); }

void tensor_load(void* to, const void* map, void* barrier, Coordinates box) {
  Thread& thread = caller();
  load_into(thread, *thread.block, issue(thread, map, to, box), *thread.block, barrier);
}

void tensor_load_in_pair(void* to, const void* map, void* barrier, Coordinates box,
                         u32 barrier_block) {
  Thread& thread = caller();
  Block& signalled = thread.block->in_cluster(barrier_block);
  if (thread.block->index % thread.block->launch->cluster / 2 != barrier_block / 2) {
    undefined(thread, "a load's mbarrier is outside its pair");
  }
  load_into(thread, *thread.block, issue(thread, map, to, box), signalled, barrier);
}

void tensor_multicast(void* to, const void* map, void* barrier, Coordinates box, u16 blocks) {
  Thread& thread = caller();
  const Copy copy = issue(thread, map, to, box);
  for (u32 rank = 0; rank < 16; ++rank) {
    if (!(blocks >> rank & 1)) continue;
    Block& block = thread.block->in_cluster(rank);
    load_into(thread, block, copy, block, barrier);
  }
}

void tensor_store(const void* map, const void* from, Coordinates box) {
  Thread& thread = caller();
  if (*std::min_element(box.at, box.at + box.count) < 0) {
    undefined(thread, "a TMA store can't start at a negative coordinate");
  }
  BulkGroups& groups = BulkGroups::of(thread);
  groups.stores.push_back({issue(thread, map, from, box), groups.committed + 1});
  ++thread.block->copies_in_flight;
}

void bulk_commit() { ++BulkGroups::of(caller()).committed; }

void bulk_wait(u32 pending, bool reads_only) {
  Thread& thread = caller();
  BulkGroups& groups = BulkGroups::of(thread);
  if (groups.committed <= pending) return;
  const u32 group = groups.committed - pending;
  pause(thread, latency(), "cp.async.bulk.wait_group");
  groups.read_through(group, *thread.block);
  thread.view.acquire({nullptr, {groups.reader, group}});
  if (reads_only) return;
  groups.write_through(group);
  thread.view.acquire({nullptr, {groups.writer, group}});
}

// For machine.py.
extern "C" [[gnu::visibility("default")]] int model_filled_bytes() { return machine->filled_bytes; }

// cuTensorMapEncodeTiled, for machine.py. `strides` leave out the first dimension, and `swizzle` is
// a span in bytes or zero. Returns the rule that is broken, or null.
extern "C" [[gnu::visibility("default")]] const char* model_encode_tiled(
    void* opaque, int element_bytes, int dimensions, u8* base, const u64* sizes, const u64* strides,
    const u64* box, int swizzle) {
  if (dimensions < 1 || dimensions > 5) return "a tensor has 1 to 5 dimensions";
  if (uintptr_t(base) % 16 != 0) return "the address must be a multiple of 16";
  TiledMap map{TiledMap::kMagic, base, {}, {}, {1, 1, 1, 1, 1}, u16(dimensions)};
  map.span = std::max(swizzle, 16);
  for (int d = 0; d < dimensions; ++d) {
    if (sizes[d] < 1 || sizes[d] > 1ull << 32) return "sizes run from 1 to 2^32";
    if (box[d] < 1 || box[d] > 256) return "a box's sides run from 1 to 256";
    if (d > 0 && (strides[d - 1] % 16 != 0 || strides[d - 1] >> 40 != 0)) {
      return "strides are multiples of 16 below 2^40";
    }
    map.sizes[d] = sizes[d];
    map.strides[d] = d == 0 ? element_bytes : strides[d - 1];
    map.box[d] = box[d];
  }
  if (map.line_bytes() % 16 != 0) return "a box's lines are multiples of 16 bytes";
  if (swizzle != 0 && map.line_bytes() > u32(swizzle)) {
    return "a box's lines can't pass the swizzle's span";
  }
  std::memcpy(opaque, &map, sizeof(map));
  return nullptr;
}

}  // namespace model
