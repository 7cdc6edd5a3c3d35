// Which experts a rank's tokens have picked, and where each row of an expert's product comes from
// and goes to. docs/architecture.md tells how a mixture of experts runs.
#pragma once

#include "ptx/convert.cuh"

namespace distmm {

// A *pick* is one token's choice of one expert. Both arrays are contiguous, with `top_k` picks for
// each token.
struct Picks {
  enum WeightType { kFloat, kBf16, kFp16 };

  const void* ids;
  const void* weights;  // or null, where they all count as one
  i64 first_expert;     // the id of expert 0
  int experts;          // of all ranks
  int tokens, top_k;
  int wide_ids;  // they have 64 bits, not 32
  int weight_type;

  // Negative for an id before the first expert's, and `experts` for one past the last's.
  DISTMM_DEVICE int expert(int pick) const {
    const i64 id =
        wide_ids ? static_cast<const i64*>(ids)[pick] : static_cast<const int*>(ids)[pick];
    return id < first_expert ? -1 : lesser<i64>(id - first_expert, experts);
  }

  DISTMM_DEVICE bool exists(int expert) const { return u32(expert) < u32(experts); }

  DISTMM_DEVICE float weight(int pick) const {
    if (!weights) return 1;
    if (weight_type == kFloat) return static_cast<const float*>(weights)[pick];
    const u16 bits = static_cast<const u16*>(weights)[pick];
    return weight_type == kBf16 ? ptx::widen(bf16{bits}) : ptx::widen(fp16{bits});
  }
};

// One for each row of the experts' products, which is one pick. The matmuls know of ranks only
// through these addresses.
struct alignas(16) Route {
  u8* token;         // its row on this GPU
  const u8* remote;  // null, or where that row may yet have to be pulled from; see pull.cuh
  u8* slot;          // on the token's rank: takes the expert's output
  float weight;
  int expert;
};

// The routes, sorted by expert.
struct Routes {
  Route* rows;
  int* offsets;  // where each expert's end
  int experts;

  DISTMM_DEVICE int count() const { return offsets[experts - 1]; }
};

}  // namespace distmm
