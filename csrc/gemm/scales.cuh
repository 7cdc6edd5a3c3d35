// Scales that are the same all along K, applied between the mainloop and the writer. Those that
// aren't are in block_scales.cuh.
#pragma once

#include "gemm/pipeline.cuh"
#include "gemm/tile.cuh"
#include "ptx/memory.cuh"

namespace distmm {

// A finished tile with its scales applied. See writers/output_writer.cuh.
template <class Sums, class Factors>
class ScaledAccumulator {
 public:
  using Tile = typename Sums::Tile;
  static constexpr int warps = Sums::warps;
  static constexpr int fragment_cols = Sums::fragment_cols;

  DISTMM_DEVICE ScaledAccumulator(Sums& sums, const Factors& factors)
      : sums_(sums), factors_(factors) {}

  template <int First, int Cols, class Visit>
  DISTMM_DEVICE void for_each_fragment(Visit&& visit) const {
    sums_.template for_each_fragment<First, Cols>([&](int row, int col, auto fragment) {
      const float a = factors_.a[row];
      const auto b = *reinterpret_cast<const decltype(fragment)*>(factors_.b + col);
      DISTMM_UNROLL
      for (int i = 0; i < fragment_cols; ++i) fragment[i] = fragment[i] * a * b[i];
      visit(row, col, fragment);
    });
  }

  DISTMM_DEVICE void release() const { sums_.release(); }

 private:
  Sums& sums_;
  const Factors& factors_;
};

// The scales of the block's tiles, in shared memory. The store warp fetches them a tile ahead, so
// that no writer waits for global memory. Each side counts its tiles in `turn`.
template <bool Present, class Sums>
class TileScales {
  using Tile = typename Sums::Tile;
  struct alignas(16) Factors {
    float a[Tile::rows], b[Tile::cols];
  };

 public:
  using Accumulator = ScaledAccumulator<Sums, Factors>;
  static constexpr int bytes = 2 * sizeof(Factors) + sizeof(Ring<2>);

  DISTMM_DEVICE void init() { ring_.init(kWarpSize, Sums::warps * kWarpSize); }

  // On the store warp: fetches those of the walk's tile, if it has one.
  template <class Loader, class Walk>
  DISTMM_DEVICE void fetch(const Loader& loader, const Walk& walk, u32 turn) {
    if (walk.done()) return;
    const auto from = loader.scale_source(walk.tile());
    float a[Tile::rows / kWarpSize], b[Tile::cols / kWarpSize];
    load(a, from.a);
    load(b, from.b);
    const auto at = place(turn);
    ring_.wait_freed(at);
    store(a, factors_[at.index].a);
    store(b, factors_[at.index].b);
    ptx::mbarrier_arrive(ring_.filled[at.index]);
  }

  // On the mainloop's warps: calls `write(accumulator)`.
  template <class Write>
  DISTMM_DEVICE void apply(Sums& sums, u32 turn, Write&& write) {
    const auto at = place(turn);
    ring_.wait_filled(at);
    Accumulator accumulator(sums, factors_[at.index]);
    write(accumulator);
    ptx::mbarrier_arrive(ring_.freed[at.index]);
  }

 private:
  DISTMM_DEVICE static Ring<2>::Cursor place(u32 turn) { return {int(turn % 2), turn / 2 % 2}; }

  template <int Count, class Source>
  DISTMM_DEVICE static void load(float (&to)[Count], const Source& from) {
    DISTMM_UNROLL
    for (int i = 0; i < Count; ++i) {
      const int line = i * kWarpSize + ptx::lane_index();
      to[i] = ptx::load_constant(from.template scales<float>(line).first);
    }
  }

  template <int Count>
  DISTMM_DEVICE static void store(const float (&from)[Count], float* to) {
    DISTMM_UNROLL
    for (int i = 0; i < Count; ++i) to[i * kWarpSize + ptx::lane_index()] = from[i];
  }

  Factors factors_[2];
  Ring<2> ring_;
};

template <class Sums>
class TileScales<false, Sums> {
 public:
  using Accumulator = Sums;
  static constexpr int bytes = 0;

  DISTMM_DEVICE void init() {}
  DISTMM_DEVICE void fetch(const auto&, const auto&, u32) {}
  template <class Write>
  DISTMM_DEVICE void apply(Sums& sums, u32, Write&& write) {
    write(sums);
  }
};

}  // namespace distmm
