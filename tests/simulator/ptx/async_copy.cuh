#pragma once

#include "ptx/mbarrier.cuh"

namespace distmm::ptx {

// The rest of the word may lie outside the tensor, so it becomes ones.
template <class T>
DISTMM_DEVICE void copy_word_async(void* to, const T* from) {
  *static_cast<u32*>(to) = ~0u;
  static_cast<T*>(to)[reinterpret_cast<u64>(from) % 4 / sizeof(T)] = *from;
}

DISTMM_DEVICE void copy_vector_async(void* to, const void* from, bool exist) {
  *static_cast<Bytes16*>(to) = exist ? *static_cast<const Bytes16*>(from) : Bytes16{};
}

DISTMM_DEVICE void mbarrier_arrive_after_copies(Mbarrier& barrier) { mbarrier_arrive(barrier); }

DISTMM_DEVICE void wait_for_copies() {}

}  // namespace distmm::ptx
