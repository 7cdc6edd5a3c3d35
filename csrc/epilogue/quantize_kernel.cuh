// Quantises a matrix by itself. Each thread takes eight values.
#pragma once

#include "epilogue/quantize.cuh"
#include "ptx/launch.cuh"

namespace distmm {

// Rows are whole vectors of eight, on their boundaries.
struct Quantizing {
  const void* from;
  e4m3* to;  // contiguous
  float* scales;
  i64 row_stride, scale_strides[2];
  u32 rows, cols, row_blocks;
};

template <class Element>
DISTMM_DEVICE void quantize_kernel(const Quantizing& job) {
  constexpr int N = 8, lanes = Quantized<N>::lanes;
  using Words = Vector<u32, N * sizeof(Element) / 4>;
  const u32 block =
      ptx::block_index() * u32(ptx::block_threads() / lanes) + ptx::thread_index() / lanes;
  const u32 row = block / job.row_blocks;
  const u32 col = block % job.row_blocks * kScaleBlock + ptx::thread_index() % lanes * N;
  const bool inside = row < job.rows && col < job.cols;
  ptx::wait_for_last_launch();
  ptx::allow_next_launch();
  const Element* const from = static_cast<const Element*>(job.from) + row * job.row_stride + col;
  const Words words = inside ? *reinterpret_cast<const Words*>(from) : Words{};
  const Quantized<N> found(ptx::widen_vector<float, Element>(words));
  if (!inside) return;
  found.store(job.to + u64{row} * job.cols, job.scales + row * job.scale_strides[0],
              job.scale_strides[1], col);
}

}  // namespace distmm
