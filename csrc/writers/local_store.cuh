// Writes each tile to a tensor on this GPU. There is one peer and no barrier.
//
// A user's writer may derive from LocalStore, and from its Params and CTiles, and call
// `write_mapped`.
#pragma once

#include "epilogue/linear.cuh"
#include "writers/local_destination.cuh"
#include "writers/output_writer.cuh"
#include "writers/tile_store.cuh"

namespace distmm {

// Joins any epilogue to the local destination.
template <class Element, class EpilogueType, int Senders = 1>
struct BasicLocalStore {
  static constexpr bool needs_sync = false;
  static constexpr int num_peers = 1;
  using Epilogue = EpilogueType;
  using Params = typename Epilogue::Params;
  using Stored = Element;

  // A gated activation may make half a cell of the last of a tile's columns.
  DISTMM_DEVICE static constexpr int line_bytes(int cols) {
    if constexpr (requires { Epilogue::result_cols(cols); }) {
      if (Epilogue::result_cols(cols) % kCellCols<Element>) return kCellBytes / 2;
    }
    return kCellBytes;
  }

  template <class Stage, int Cols>
  using StoreFor =
      TileStore<Element, Stage, Epilogue::output_cols(Cols), Cols, line_bytes(Cols), Senders>;

  template <class Stage>
  struct CTiles {
    static_assert(TileEpilogue<Epilogue, typename Stage::Tile>);

    StoreFor<Stage, Stage::Tile::cols> store;
    typename Epilogue::template Shared<typename Stage::Tile> epilogue;

    DISTMM_DEVICE void init() {
      store.init();
      epilogue.init();
    }
  };

  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float alpha,
                                          const Params& params) {
    write_mapped(c_tiles, stage, alpha, params, [](int, int, auto fragment) { return fragment; });
  }

  // Stores `map(row, col, fragment)` for each fragment of the epilogue's output, which is still in
  // fp32, and releases the accumulator.
  template <class Stage, class Map>
  DISTMM_DEVICE static void write_mapped(CTiles<Stage>& c_tiles, Stage& stage, float alpha,
                                         const Params& params, Map&& map) {
    auto& store = c_tiles.store;
    Epilogue::apply(
        c_tiles.epilogue, stage, alpha, params, [&] { return store.tiles_put(); },
        [&](auto&& source, auto&& finish) {
          store.put(stage, source, [&](int row, int col, auto fragment) {
            return map(row, col, finish(row, col, fragment));
          });
        });
  }

  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile_coord, const Shape& shape, bool, const Params& params) {
    Epilogue::fetch(c_tiles.epilogue, tile_coord, shape, params);
    const Coord extent{shape.batch, shape.m, Epilogue::output_cols(shape.n)};
    const LocalDestination<Element, Stage::Tile::ragged> tensor{c_tma_ops[0], {.extent = extent}};
    const Coord corner{tile_coord.batch, tile_coord.row, Epilogue::output_cols(tile_coord.col)};
    c_tiles.store.send(corner, tensor, [](int) {});
  }
};

// Writes alpha * tile + bias.
template <class Element>
struct LocalStore : BasicLocalStore<Element, LinearEpilogue<Element>> {};

using LocalStoreParams = LinearEpilogueParams;

}  // namespace distmm
