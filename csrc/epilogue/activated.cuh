// The epilogue that gives an activation of alpha * tile + bias. See epilogue/epilogue.cuh.
#pragma once

#include "epilogue/activations.cuh"
#include "epilogue/linear.cuh"

namespace distmm {

struct ActivatedParams {
  const void* bias;     // null, or one for each column of the result
  const void* up_bias;  // for the second half of a gated tile; null exactly if `bias` is
};

// If it `Keeps` the activation's input for the backward pass, that comes first in its output.
template <class Element, class Activation, bool Keeps = false>
struct ActivatedEpilogue {
  using Linear = LinearEpilogue<Element>;
  using Params = ActivatedParams;
  template <class Tile>
  using Shared = typename Linear::template Shared<Tile>;

  DISTMM_DEVICE static constexpr int result_cols(int cols) { return cols / Activation::parts; }
  DISTMM_DEVICE static constexpr int output_cols(int cols) {
    return result_cols(cols) + (Keeps ? cols : 0);
  }

  template <class Tile>
  DISTMM_DEVICE static void fetch(Shared<Tile>& shared, Coord tile_coord, const Shape& shape,
                                  const Params& params) {
    if (params.bias == nullptr) return;
    constexpr int cols = result_cols(Tile::cols);
    const int first = result_cols(tile_coord.col), end = result_cols(shape.n);
    Linear::template copy<Tile, cols>(shared.bias, params.bias, tile_coord.batch, first, end);
    if constexpr (Activation::parts == 2) {
      Linear::template copy<Tile, cols>(shared.bias + cols, params.up_bias, tile_coord.batch, first,
                                        end);
    }
    ptx::mbarrier_arrive(shared.filled);
  }

  template <class Tile, class Accumulator, class Turn, class Store>
  DISTMM_DEVICE static void apply(Shared<Tile>& shared, Accumulator& accumulator, float alpha,
                                  const Params& params, Turn&& turn, Store&& store) {
    Linear::apply(shared, accumulator, alpha, {params.bias}, turn, [&](auto&, auto linear) {
      store(Output<Accumulator, decltype(linear)>{accumulator, linear},
            [](int, int, auto fragment) { return fragment; });
    });
  }

 private:
  template <class Accumulator, class Finish>
  struct Output {
    using Tile = typename Accumulator::Tile;
    using Fragment = Vector<float, Accumulator::fragment_cols>;
    static constexpr int kept = Keeps ? Tile::cols : 0;

    Accumulator& sums;
    const Finish& linear;

    template <int First, int Cols, class Visit>
    DISTMM_DEVICE void for_each_fragment(Visit&& visit) const {
      if constexpr (First < kept) {
        for_each_input<First, Cols>(visit);
      } else {
        Fragment ups[Tile::rows * Cols / (Accumulator::warps * kWarpSize * Fragment::size)];
        int held = 0, used = 0;
        if constexpr (Activation::parts == 2) {
          for_each_input<First - kept + Tile::cols / 2, Cols>(
              [&](int, int, Fragment up) { ups[held++] = up; });
        }
        for_each_input<First - kept, Cols>([&](int row, int col, Fragment x) {
          DISTMM_UNROLL
          for (int i = 0; i < x.size; ++i) {
            x[i] = Activation::of(x[i]);
            if constexpr (Activation::parts == 2) x[i] *= ups[used][i];
          }
          ++used;
          visit(row, kept + col, x);
        });
      }
    }

    template <int First, int Cols, class Visit>
    DISTMM_DEVICE void for_each_input(Visit&& visit) const {
      sums.template for_each_fragment<First, Cols>(
          [&](int row, int col, Fragment x) { visit(row, col, linear(row, col, x)); });
    }
  };
};

}  // namespace distmm
