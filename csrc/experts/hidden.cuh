// What happens to the experts' hidden rows between two matmuls. Only the rows that have a route
// are touched.
#pragma once

#include "epilogue/activations.cuh"
#include "epilogue/quantize.cuh"
#include "experts/routes.cuh"
#include "ptx/launch.cuh"

namespace distmm {

constexpr int kHiddenWarps = 4;

// Its rows start on the boundaries of vectors, and are padded to the next.
struct HiddenRows {
  u8* data;
  i64 row_bytes;

  template <class T>
  DISTMM_DEVICE T* row(int index) const {
    return reinterpret_cast<T*>(data + index * row_bytes);
  }
};

// Each row goes to one of `takers`, which are blocks or warps.
template <class Visit>
DISTMM_DEVICE void for_each_routed_row(const Routes& routes, int taker, int takers, Visit&& visit) {
  ptx::wait_for_last_launch();
  ptx::allow_next_launch();
  const int count = routes.count();
  DISTMM_NO_UNROLL
  for (int row = taker; row < count; row += takers) visit(row);
}

struct HiddenQuantizing {
  Routes routes;
  HiddenRows rows;  // the e4m3 replace the first half of each
  float* scales;    // contiguous
  int cols;
};

template <class Element>
DISTMM_DEVICE void quantize_hidden_kernel(const HiddenQuantizing& job) {
  constexpr int kInFlight = 2, step = kHiddenWarps * kWarpSize * 8;
  for_each_routed_row(job.routes, ptx::block_index(), ptx::grid_blocks(), [&](int row) {
    float* const scales = job.scales + i64{row} * ceil_div(job.cols, kScaleBlock);
    DISTMM_NO_UNROLL
    for (int first = 0; first < job.cols; first += kInFlight * step) {
      const int own = first + ptx::thread_index() * 8;
      Bytes16 words[kInFlight];
      DISTMM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int col = own + i * step;
        words[i] = col < job.cols ? job.rows.row<Bytes16>(row)[col / 8] : Bytes16{};
      }
      ptx::block_sync();  // each thread's reads precede the stores that replace them
      DISTMM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int col = own + i * step;
        if (!ptx::warp_ballot(col < job.cols)) break;
        auto values = ptx::widen_vector<float, Element>(words[i]);
        DISTMM_UNROLL
        for (int j = 1; j < 8; ++j) values[j] = col + j < job.cols ? values[j] : 0;
        const Quantized<8> found(values);
        if (col < job.cols) found.store(job.rows.row<e4m3>(row), scales, 1, col);
      }
    }
  });
}

// The backward pass through the activation and the pick's weight. Both matrices change in place.
struct HiddenGradient {
  Routes routes;
  HiddenRows inputs;    // of the activation; they become their own gradient
  HiddenRows arriving;  // the token's gradient times w_out^T; it becomes the weighted activation
  Bytes16* columns;  // null, or two for each row, which begin with a one and with the pick's weight
  const void* bias_out;  // or null
  int inner, hidden;
  int part_bytes;  // a token's gradient follows so many in its row, and so does a slot's float
};

namespace detail {

// Returns this lane's share of the gradient of the pick's weight.
template <class Element, class Activation, int N>
DISTMM_DEVICE float through_activation(const HiddenGradient& job, int row, float weight) {
  using Values = Vector<Element, N>;
  constexpr bool gated = Activation::parts == 2;
  Values* const gates = job.inputs.row<Values>(row);
  Values* const ups = gates + job.inner / N;
  Values* const others = job.arriving.row<Values>(row);
  float total = 0;
  DISTMM_NO_UNROLL
  for (int at = ptx::lane_index(); at < job.inner / N; at += kWarpSize) {
    const Values gate = gates[at], up = gated ? ups[at] : gate, arriving = others[at];
    Vector<float, N> of_gate, of_up, weighted;
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) {
      const float x = ptx::widen(gate[i]), factor = gated ? ptx::widen(up[i]) : 1;
      const float y = Activation::of(x), of_result = ptx::widen(arriving[i]);
      total += of_result * (y * factor);
      of_gate[i] = weight * of_result * factor * Activation::slope(x);
      of_up[i] = weight * of_result * y;
      weighted[i] = weight * (y * factor);
    }
    gates[at] = ptx::round_vector<Element>(of_gate);
    if constexpr (gated) ups[at] = ptx::round_vector<Element>(of_up);
    others[at] = ptx::round_vector<Element>(weighted);
  }
  return total;
}

}  // namespace detail

template <class Element, class Activation>
DISTMM_DEVICE void hidden_gradient_kernel(const HiddenGradient& job) {
  const int lane = ptx::lane_index();
  const int warp = ptx::warp_index() * ptx::grid_blocks() + ptx::block_index();
  for_each_routed_row(job.routes, warp, kHiddenWarps * ptx::grid_blocks(), [&](int row) {
    const Route route = job.routes.rows[row];
    float total = job.inner % 8 == 0
                      ? detail::through_activation<Element, Activation, 8>(job, row, route.weight)
                      : detail::through_activation<Element, Activation, 1>(job, row, route.weight);
    if (job.bias_out) {
      const auto* const bias =
          static_cast<const Element*>(job.bias_out) + i64{route.expert} * job.hidden;
      const auto* const arriving = reinterpret_cast<const Element*>(route.token + job.part_bytes);
      for (int col = lane; col < job.hidden; col += kWarpSize) {
        total += ptx::widen(bias[col]) * ptx::widen(arriving[col]);
      }
    }
    total = joined_across<kWarpSize>(total, [](float a, float b) { return a + b; });
    if (lane == 0) *reinterpret_cast<float*>(route.slot + job.part_bytes) = total;
    if (job.columns && lane < 2) {
      job.columns[2 * i64{row} + lane] = {ptx::round_to<Element>(lane ? route.weight : 1.f).bits};
    }
  });
}

}  // namespace distmm
