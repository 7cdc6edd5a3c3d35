// How a block's warpgroups share out the 65,536 registers of a Hopper SM. All counts are for a
// thread.
#pragma once

#include "gemm/tile.cuh"

namespace distmm {

// If it `MayBorrow`, the last four warps can spare most of theirs.
template <class Element, class Tile, bool ScalesBlocks, bool MayBorrow>
class RegisterShares {
  static constexpr int kMultiplying = Tile::rows / 64;
  static constexpr int kWarpgroups = kMultiplying + Tile::gathered + 1;
  static constexpr bool kWide8Bit = sizeof(Element) == 1 && kMultiplying == 2 && Tile::cols >= 128;
  // Block scales can use 8 more, unless the experts' loaders and stores would then spill.
  static constexpr bool kTakesMost =
      ScalesBlocks && !Tile::gathered && !(Tile::ragged && Tile::cols == 256);

 public:
  static constexpr int at_start = kWarpgroups == 2 ? 255 : kWarpgroups == 3 ? 168 : 128;
  static constexpr bool change = (MayBorrow && kWide8Bit) || Tile::gathered;

  static constexpr int multiplying = !change             ? at_start
                                     : kMultiplying == 1 ? 248
                                     : !kWide8Bit        ? 176
                                     : kTakesMost        ? 232
                                                         : 224;
  static constexpr int gathering = !Tile::gathered     ? 0
                                   : kMultiplying == 1 ? 128
                                   : kWide8Bit         ? 32
                                                       : 48;
  static constexpr int last = kWarpgroups * at_start - kMultiplying * multiplying - gathering;
};

}  // namespace distmm
