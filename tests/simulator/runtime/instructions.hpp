// The instructions that the simulator executes. The headers in ../ptx are thin wrappers around
// these. Includes nothing, which keeps each kernel's compile short.
#pragma once

#pragma GCC visibility push(default)
namespace model {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// scheduler.cpp
[[gnu::const]] u32 thread_index();
[[gnu::const]] u32 block_threads();
[[gnu::const]] u32 block_index();
[[gnu::const]] u32 grid_blocks();
[[gnu::const]] void* shared_memory();
u64 nanoseconds();
u64 globaltimer();  // the same, unless it has been set back
void nanosleep(u32 ns);
[[noreturn]] void trap();
void wait_for_last_launch();

// memory.cpp. Weak accesses need no call: the compiler reports each to the simulator.
enum class Order { relaxed, acquire, release, acq_rel };
enum class Scope { block, gpu, system };
enum class Space { shared, global };
void* static_shared(const void* variable, u32 bytes);  // `variable` tells them apart
u32 shared_address(const void* pointer);
u64 load(const void* address, int bytes, Order order, Scope scope);
void store(void* address, int bytes, u64 value, Order order, Scope scope);
u64 atomic_add(void* address, int bytes, u64 value, Order order, Scope scope);
u64 atomic_cas(void* address, int bytes, u64 expected, u64 value, Order order, Scope scope);
void fence_acquire(Scope scope);
void fence_proxy_async(Space space);

// barriers.cpp
constexpr u32 kWholeBlock = ~0u;
void warp_barrier(u32 lanes);
u32 ballot(u32 lanes, bool vote);
u32 shuffle(u32 lanes, u32 value, u32 source_lane);
u32 redux(u32 lanes, u32 value, u32 (*combine)(u32, u32));
bool elect(u32 lanes);
void block_barrier(u32 id, u32 threads);
void cluster_barrier(Order arrival);

// mbarrier.cpp
void mbarrier_init(void* barrier, u32 arrivals);
void fence_mbarrier_init();
void mbarrier_arrive(void* barrier, u32 expected_bytes);
void mbarrier_arrive_remote(void* barrier, u32 block_in_cluster, u32 expected_bytes = 0);
bool mbarrier_try_wait(void* barrier, u32 parity);

// cluster.cpp
[[gnu::const]] u32 cluster_blocks();
void store_async(void* to, const void* sixteen_bytes, void* barrier, u32 block_in_cluster);

// tma.cpp
struct Coordinates {
  int count;
  int at[5];
};
void prefetch_tensor_map(const void* map);
void tensor_load(void* to, const void* map, void* barrier, Coordinates box);
void tensor_multicast(void* to, const void* map, void* barrier, Coordinates box, u16 blocks);
void tensor_load_in_pair(void* to, const void* map, void* barrier, Coordinates box,
                         u32 barrier_block);
void tensor_store(const void* map, const void* from, Coordinates box);
void bulk_commit();
void bulk_wait(u32 pending, bool reads_only);

// wgmma.cpp
enum class Format { bf16, fp16, e4m3 };
struct Mma {
  u64 a, b;
  int n;
  Format format;
  bool transpose_a, transpose_b, add;
};
void wgmma_fence();
void wgmma(float* accumulators, Mma mma);
void wgmma_commit();
void wgmma_wait(u32 pending);

// tensor_memory.cpp. `blocks` is the .cta_group.
void tcgen05_alloc(int blocks, u32* result, u32 columns);
void tcgen05_relinquish(int blocks);
void tcgen05_dealloc(int blocks, u32 address, u32 columns);
void tcgen05_fence_before();
void tcgen05_fence_after();
void tcgen05_load_16x256b(float* registers, u32 address, int repeats);
void tcgen05_wait_loads();

// tcgen05_mma.cpp
enum class MmaKind { f16, f8f6f4 };
void tcgen05_mma(int blocks, MmaKind kind, u32 d, u64 a, u64 b, u32 instruction, bool add);
void tcgen05_commit(int blocks, void* barrier, u16 multicast);  // zero for none

}  // namespace model
#pragma GCC visibility pop
