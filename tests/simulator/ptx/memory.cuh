#pragma once

#include "ptx/base.cuh"

namespace distmm::ptx {

DISTMM_DEVICE u64 load_acquire_sys(const u64* address) {
  return model::load(address, 8, model::Order::acquire, model::Scope::system);
}
DISTMM_DEVICE u64 load_relaxed_sys(const u64* address) {
  return model::load(address, 8, model::Order::relaxed, model::Scope::system);
}
DISTMM_DEVICE void store_release_sys(u64* address, u64 value) {
  model::store(address, 8, value, model::Order::release, model::Scope::system);
}
DISTMM_DEVICE void store_relaxed_sys(u64* address, u64 value) {
  model::store(address, 8, value, model::Order::relaxed, model::Scope::system);
}
DISTMM_DEVICE Bytes16 load_pair_relaxed_sys(const void* address) {
  const u64* const words = static_cast<const u64*>(address);
  return bit_cast<Bytes16>(Vector<u64, 2>{load_relaxed_sys(words), load_relaxed_sys(words + 1)});
}
DISTMM_DEVICE void store_pair_relaxed_sys(void* address, const Bytes16& v) {
  auto& words = *static_cast<Vector<u64, 2>*>(address);  // checks the alignment
  for (int i = 0; i < 2; ++i) store_relaxed_sys(&words[i], bit_cast<Vector<u64, 2>>(v)[i]);
}
// Nothing relies on it for a release.
DISTMM_DEVICE void fence_sys() { model::fence_acquire(model::Scope::system); }
DISTMM_DEVICE void fence_acquire_sys() { model::fence_acquire(model::Scope::system); }

DISTMM_DEVICE u32 load_relaxed_shared(const u32* address) {
  return model::load(address, 4, model::Order::relaxed, model::Scope::block);
}
DISTMM_DEVICE u32 load_acquire_shared(const u32* address) {
  return model::load(address, 4, model::Order::acquire, model::Scope::block);
}
DISTMM_DEVICE void store_release_shared(u32* address, u32 value) {
  model::store(address, 4, value, model::Order::release, model::Scope::block);
}
DISTMM_DEVICE void store_relaxed_shared(u32* address, u32 value) {
  model::store(address, 4, value, model::Order::relaxed, model::Scope::block);
}

DISTMM_DEVICE Bytes16 load_once(const void* address) {
  return *static_cast<const Bytes16*>(address);
}
DISTMM_DEVICE void prefetch(const void*) {}
DISTMM_DEVICE void discard_line(const void* address) {
  struct alignas(128) Line {
    Bytes16 vectors[8];
  };
  for (Bytes16& vector : static_cast<Line*>(const_cast<void*>(address))->vectors) {
    vector = {~0u, ~0u, ~0u, ~0u};
  }
}
template <class T>
DISTMM_DEVICE T load_constant(const T* address) {
  return *address;
}
template <class T>
DISTMM_DEVICE T* opaque(T* address) {
  return address;
}
template <class T>
DISTMM_DEVICE T* opaque_each_time(T* address) {
  return address;
}
DISTMM_DEVICE void store_weak(void* address, const Bytes16& v) {
  *static_cast<Bytes16*>(address) = v;
}

DISTMM_DEVICE u64 atomic_add_acq_rel_gpu(u64* address, u64 value) {
  return model::atomic_add(address, 8, value, model::Order::acq_rel, model::Scope::gpu);
}
DISTMM_DEVICE u64 atomic_add_relaxed_gpu(u64* address, u64 value) {
  return model::atomic_add(address, 8, value, model::Order::relaxed, model::Scope::gpu);
}
DISTMM_DEVICE u64 atomic_cas_relaxed_gpu(u64* address, u64 expected, u64 value) {
  return model::atomic_cas(address, 8, expected, value, model::Order::relaxed, model::Scope::gpu);
}
DISTMM_DEVICE void store_release_gpu(u64* address, u64 value) {
  model::store(address, 8, value, model::Order::release, model::Scope::gpu);
}
DISTMM_DEVICE u64 load_acquire_gpu(const u64* address) {
  return model::load(address, 8, model::Order::acquire, model::Scope::gpu);
}
DISTMM_DEVICE u64 load_relaxed_gpu(const u64* address) {
  return model::load(address, 8, model::Order::relaxed, model::Scope::gpu);
}
DISTMM_DEVICE void store_relaxed_gpu(u64* address, u64 value) {
  model::store(address, 8, value, model::Order::relaxed, model::Scope::gpu);
}
DISTMM_DEVICE u32 atomic_add_shared(u32* address, u32 value) {
  return model::atomic_add(address, 4, value, model::Order::relaxed, model::Scope::gpu);
}
DISTMM_DEVICE u32 atomic_add_acq_rel_shared(u32* address, u32 value) {
  return model::atomic_add(address, 4, value, model::Order::acq_rel, model::Scope::block);
}

}  // namespace distmm::ptx
