// The destination that is spread over ranks: each cell goes to this rank's slot on every peer whose
// shard it touches, through one TMA descriptor for each peer. Telling the peer that the cell has
// landed is the protocol's business. See writers/destination.cuh.
#pragma once

#include "comm/shard.cuh"
#include "writers/destination.cuh"

namespace distmm {

template <class Element, int Peers>
struct PeerDestination {
  const ptx::TensorMap* maps;
  const Shard* shards;
  int buffer;  // the side of the workspace's double buffer

  DISTMM_DEVICE void store(const SharedCell& cell) const {
    for_each_owner<Element, Peers>(shards, cell.at, [&](int peer) {
      const Shard& shard = shards[peer];
      const Coord to = shard.in_panel(shard.local(cell.at));
      // TMA clips what overhangs a shard's end, but can't start before its beginning.
      if (Peers == 1 || to.row >= 0) {
        if (ptx::lane_index() == 0) cell.store_by_tma(maps[peer], to, buffer);
      } else {
        copy_cell<Element>(shard, buffer, cell.at,
                           [&](int row, int byte) { return cell.read(row, byte); });
      }
    });
  }
};

}  // namespace distmm
