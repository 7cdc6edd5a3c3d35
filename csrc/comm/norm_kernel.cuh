// Normalises a sum that the launch before has made. After a short matmul that is faster than
// comm/row_norm.cuh, since all SMs share the sum and this kernel has little code to fetch. The bits
// are the same.
#pragma once

#include "comm/normed_row.cuh"
#include "ptx/launch.cuh"

namespace distmm {

struct NormOfSum {
  Norm norm;
  TensorSink sum, sink;  // they may be the same
};

constexpr int kNormThreads = 256;

// Each team takes one row.
template <class Sum, class Out, class Normed, int N, bool Centred>
DISTMM_DEVICE void norm_kernel(const NormOfSum& job) {
  constexpr int kInFlight = 4;
  using Row = NormedRow<Sum, Out, Normed, N>;
  Team team(ptx::dynamic_shared<TeamScratch>(), job.norm.team);
  const Coord extent = job.sink.extent;
  const int index = (ptx::block_index() * kNormThreads + ptx::thread_index()) / team.threads();
  Norm norm = job.norm;
  norm.centred = Centred;  // which leaves out the other kind's code
  const Row row{norm, job.sink, {index / extent.row, index % extent.row, 0}, team};
  const Out* const sum = job.sum.address<Out>(row.at);
  const bool exists = row.at.batch < extent.batch;
  if (exists) row.prefetch();
  ptx::wait_for_last_launch();
  ptx::allow_next_launch();
  if (!exists) return;

  struct Loaded {
    typename Row::Words words[kInFlight];
  };
  const auto load = [&](int col, int count) {
    Loaded loaded{};
    DISTMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i < count) loaded.words[i] = load_words<N>(sum + col + i * team.threads() * N);
    }
    return loaded;
  };
  const auto nth = [](const Loaded& loaded, int i, int) { return loaded.words[i]; };
  if (!row.template write_from_registers<kInFlight>(load, nth)) {
    row.template write<kInFlight, kInFlight>(load, nth);
  }
}

}  // namespace distmm
