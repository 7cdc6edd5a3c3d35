// What CUDA C++ adds to C++, for a host compiler. With that, the product's own base.cuh serves,
// apart from two functions.
#pragma once

#include "../runtime/instructions.hpp"
#include "../runtime/maths.hpp"

#define __device__
#define __forceinline__ __attribute__((always_inline)) inline
#define __shared__
#define __align__(bytes)
#define __grid_constant__
#define __cluster_dims__(...)
#define __launch_bounds__(...)
// Checked but not emitted: compiler.py adds an entry that reads the parameters in place.
#define __global__ inline
#define memcpy __builtin_memcpy

namespace model {
struct Dim {
  u32 x;
};
}  // namespace model

#define threadIdx (model::Dim{model::thread_index()})
#define blockDim (model::Dim{model::block_threads()})
#define blockIdx (model::Dim{model::block_index()})
#define gridDim (model::Dim{model::grid_blocks()})
#define __cvta_generic_to_shared model::shared_address

#define dynamic_shared replaced_dynamic_shared
#define trap replaced_trap
#include_next "ptx/base.cuh"
#undef dynamic_shared
#undef trap

namespace distmm::ptx {

template <class T>
DISTMM_DEVICE T& dynamic_shared() {
  return *static_cast<T*>(model::shared_memory());
}

DISTMM_DEVICE void trap() { model::trap(); }

}  // namespace distmm::ptx
