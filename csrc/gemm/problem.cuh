// The kernel parameter that describes the product.
#pragma once

#include "gemm/scales.cuh"
#include "gemm/tile.cuh"

namespace distmm {

// The host's plan for gemm/relay.cuh, which explains heads and tails. No other scheduler reads it.
struct Relay {
  // For each tile of the last wave, there is room for its head's sums and a word for each of the
  // mainloop's warps. Neither is initialised.
  u8* sums;
  u64* words;
  // Both blocks swap this into a word. The one that finds it there came second, and clears it.
  u64 ticket;
  int tails;   // how many tiles the last wave has; zero for no relay
  int stages;  // how many stages a head has
  int wave;    // the last wave's first unit
  int early;   // a block sums its heads once its own tiles have reached this unit
};

struct Problem {
  Shape shape;  // no side is zero
  float alpha;
  Scales scales;  // only for 8-bit operands
  Relay relay;
};

}  // namespace distmm
