// The kernel parameter that describes the product.
#pragma once

#include "gemm/roll_call.cuh"
#include "gemm/scales.cuh"
#include "gemm/tile.cuh"
#include "gemm/trim.cuh"

namespace distmm {

// The host's plan for gemm/relay.cuh, which explains heads and tails. No other scheduler reads it.
struct Relay {
  // For each tile of the last wave, there is room for its head's sums and a word for each of the
  // mainloop's warps. Neither is initialised.
  u8* sums;
  u64* words;
  // In a word, this says that the sums are there. Each launch has another.
  u64 ticket;
  int tails;   // how many tiles the last wave has; zero for no relay
  int stages;  // how many stages a head has
  int wave;    // the last wave's first unit
  int early;   // a block sums its heads once its own tiles have reached this unit
};

struct Problem {
  Shape shape;  // no side is zero
  float alpha;
  Trim trim;  // only for trimmed tiles
  int ahead;
  Scales scales;  // only for 8-bit operands
  Relay relay;
  // For a writer that has no roll call of its own. If null, each block has a fixed share of tiles.
  Queues* queues;
};

}  // namespace distmm
