// The local stores for an activation, which may keep its input too.
#pragma once

#include "epilogue/activated.cuh"
#include "writers/local_store.cuh"

namespace distmm {

template <class Element, class Activation>
struct ActivatedStore : BasicLocalStore<Element, ActivatedEpilogue<Element, Activation>> {};

// The first descriptor is the result's. Each part of the input has one more, of the same shape.
template <class Element, class Activation>
struct KeepingStore : BasicLocalStore<Element, ActivatedEpilogue<Element, Activation, true>> {
  static constexpr int num_peers = 1 + Activation::parts;
  using Epilogue = ActivatedEpilogue<Element, Activation, true>;

  template <class CTiles>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles& c_tiles, Coord tile_coord,
                                 const Shape& shape, bool, const ActivatedParams& params) {
    Epilogue::fetch(c_tiles.epilogue, tile_coord, shape, params);
    using Store = decltype(CTiles::store);
    const Tensors<Store::slabs / num_peers * Store::cell_cols, Store::Tile::ragged> tensors{
        c_tma_ops,
        {.extent = {shape.batch, shape.m, Epilogue::result_cols(shape.n)}},
        Epilogue::result_cols(tile_coord.col)};
    c_tiles.store.send({tile_coord.batch, tile_coord.row, 0}, tensors, [](int) {});
  }

 private:
  // Each takes `Cols` of a tile's output, at its own column `first`.
  template <int Cols, bool Ragged>
  struct Tensors {
    const ptx::TensorMap* maps;
    Box box;
    int first;

    DISTMM_DEVICE void store(const SharedCell& cell) const {
      const u32 col = cell.at.col;
      const LocalDestination<Element, Ragged> tensor{maps[(col / Cols + 1) % num_peers], box};
      tensor.store({cell.lines, {cell.at.batch, cell.at.row, first + int(col % Cols)}});
    }
  };
};

}  // namespace distmm
