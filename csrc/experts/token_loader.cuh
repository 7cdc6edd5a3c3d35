// The loaders that read tokens from where their routes say, so that no sorted copy of them is made.
// Hopper's TMA can't gather rows, so the tile must be `gathered` (gemm/tile.cuh), and warps of
// their own copy them. See gemm/loader.cuh.
#pragma once

#include "experts/pull.cuh"
#include "gemm/ragged_loader.cuh"
#include "gemm/scheduler.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/collective.cuh"
#include "writers/destination.cuh"

namespace distmm {

// One of the parts that lie side by side in each token's row.
struct TokenPart {
  Routes routes;
  const u8* first;    // no row starts before it, or 2^32 - 1 vectors after it
  int offset, bytes;  // whole vectors. FP8 is followed by its scales.

  // A lane holds a row as its distance from `first`, which takes one register.
  DISTMM_DEVICE u32 distance(int row) const { return u64(routes.rows[row].token - first) / 16; }
  DISTMM_DEVICE const u8* start(int byte) const { return first + (offset + byte); }
};

// What the load warp sees of an operand that it doesn't load.
struct GatheredSource {
  const OperandLayout& layout;

  DISTMM_DEVICE GatheredSource with(const OperandLayout&) const { return *this; }

  template <int Panels>
  DISTMM_DEVICE int lines() const {
    return 0;
  }
  template <int Panels, class Copy>
  DISTMM_DEVICE void for_each_box(u8 (*)[kPanelBytes], int, int, Copy&&) const {}
};

// A thread of the gather warps. Eight lanes copy a line, so a *step* of all the warps takes 16
// lines. Each lane reads one route, and the lanes of a line share theirs for eight steps.
class GatherLane {
 public:
  static constexpr int step_lines = kGatherWarps * kWarpSize / 8, held_lines = 8 * step_lines;

  // The shuffle hides its bits, so that the steps' addresses share one register.
  DISTMM_DEVICE GatherLane()
      : place_(ptx::warp_broadcast(line() * kSwizzleBytes + SharedCell::swizzled(line(), byte()),
                                   ptx::lane_index())) {}

  DISTMM_DEVICE static int line() { return u32(ptx::thread_index()) / 8 % step_lines; }
  DISTMM_DEVICE static int byte() { return u32(ptx::lane_index()) % 8 * 16; }
  DISTMM_DEVICE static int held_line() { return u32(ptx::lane_index()) % 8 * step_lines + line(); }

  // On a whole warp: what is held for this lane's line, in so many steps from `first` on.
  template <int Steps>
  DISTMM_DEVICE static Vector<u32, Steps> shared(u32 held, int first = 0) {
    Vector<u32, Steps> found;
    DISTMM_UNROLL
    for (int i = 0; i < Steps; ++i) found[i] = ptx::run_broadcast<8>(held, first + i);
    return found;
  }

  DISTMM_DEVICE void copy(void* lines, int step, const u8* from, bool exists) const {
    u8* const to = static_cast<u8*>(lines) + place_;
    ptx::copy_vector_async(to + step * step_lines * kSwizzleBytes, from, exists);
  }

 private:
  int place_;
};

// Gathers a tile whose rows are tokens. Those that don't exist become zeros, but a panel that has
// none stays as it is.
template <class Element, int Rows>
class TokenRows {
 public:
  static constexpr u32 absent = ~0u;  // as a row's distance

  DISTMM_DEVICE TokenRows(const TokenPart& tokens, int count, u32 held)
      : tokens_(tokens), count_(count), held_(held), distances_(GatherLane::shared<kSteps>(held)) {}

  template <class Block, class Scales>
  DISTMM_DEVICE void gather(Block& to, Scales& scales, int k) const {
    const int at = k * sizeof(Element) + GatherLane::byte();
    const u8* const start = ptx::opaque(tokens_.start(at));
    DISTMM_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step * GatherLane::step_lines == kPanelSide && count_ <= kPanelSide) break;
      lane_.copy(to.a, step, start + u64{distances_[step]} * 16,
                 at < tokens_.bytes && distances_[step] != absent);
    }
    if constexpr (sizeof(Element) == 1) {
      // A stage may reach past K, where its zeros need some scale that is a number.
      const int block = u32(lesser(k, tokens_.bytes - 1)) / kScaleBlock;
      const u8* const first = ptx::opaque(tokens_.start(tokens_.bytes + block * 4));
      if (held_ != absent) {
        ptx::copy_word_async(scales.of_row(GatherLane::held_line()),
                             reinterpret_cast<const float*>(first + u64{held_} * 16));
      }
    }
  }

 private:
  static constexpr int kSteps = Rows / GatherLane::step_lines;
  static_assert(Rows <= GatherLane::held_lines);

  const TokenPart& tokens_;
  int count_;
  u32 held_;
  Vector<u32, kSteps> distances_;
  GatherLane lane_;
};

// `a` is the tokens. `Weights` is the loader that has `b`, and its own `a` is unused.
template <class Element, int Rows, class Weights>
struct TokenLoader {
  static constexpr int b_panel_cols = kBPanelCols<Weights>;

  Weights described;
  OperandLayout layout;  // all zeros
  TokenPart tokens;
  Pull pull;

  DISTMM_DEVICE bool a_transposed() const { return false; }
  DISTMM_DEVICE bool b_transposed() const { return described.b_transposed(); }
  DISTMM_DEVICE void prefetch() const { described.prefetch(); }
  DISTMM_DEVICE void spare() const { pull.run<sizeof(Element) == 1 ? 4 : 16>(tokens.routes); }

  template <class CTiles, class Params>
  DISTMM_DEVICE auto begin_tile(Coord tile, CTiles&, const Params&) const {
    const auto b = described.source(tile).b;
    return TileSource<GatheredSource, decltype(b)>{{layout}, b};
  }

  DISTMM_DEVICE TokenRows<Element, Rows> gatherer(Coord tile, const Shape& shape, KRange) const {
    const int count = ptx::redux_max<kWarpSize>(lesser(Rows, shape.m - tile.row));
    const int row = tile.row + lesser(GatherLane::held_line(), count - 1);
    const u32 distance = tokens.distance(row);
    if (pull.drawn) pull.wait(tokens.routes.rows[row]);
    return {tokens, count,
            GatherLane::held_line() < count ? distance : TokenRows<Element, Rows>::absent};
  }
};

// Gathers `a` if `First`, else `b`, for a tile whose K is tokens of 16-bit values. Those past the
// range become zeros.
template <bool First>
class TokenColumns {
 public:
  DISTMM_DEVICE TokenColumns(const TokenPart& tokens, int first, int begin, int end)
      : tokens_(tokens), first_(first * 2), begin_(begin), end_(end), next_(distance(begin)) {}

  // The k-blocks come in order. It reads the routes of two while it copies the two before.
  template <class Block, class Scales>
  DISTMM_DEVICE void gather(Block& to, Scales&, int k) {
    constexpr int steps = kPanelSide / GatherLane::step_lines;
    constexpr int panels = (First ? sizeof(to.a) : sizeof(to.b)) / kPanelBytes;
    const int skipped = u32(k - begin_) % GatherLane::held_lines / GatherLane::step_lines;
    if (skipped == 0) held_ = next_, next_ = distance(k + GatherLane::held_lines);
    const int at = first_ + GatherLane::byte(), lines = end_ - k - GatherLane::line();
    const u8* const start = ptx::opaque(tokens_.start(at));
    const auto distances = GatherLane::shared<steps>(held_, skipped);
    DISTMM_UNROLL
    for (int step = 0; step < steps; ++step) {
      const u8* const from = start + u64{distances[step]} * 16;
      DISTMM_UNROLL
      for (int i = 0; i < panels; ++i) {
        const bool exists =
            step * GatherLane::step_lines < lines && at + i * kSwizzleBytes < tokens_.bytes;
        lane_.copy((First ? to.a : to.b)[i], step, from + i * kSwizzleBytes, exists);
      }
    }
  }

 private:
  DISTMM_DEVICE u32 distance(int k) const {
    const int row = k + GatherLane::held_line();
    return row < end_ ? tokens_.distance(row) : 0;
  }

  const TokenPart& tokens_;
  int first_, begin_, end_;
  u32 next_, held_ = 0;
  GatherLane lane_;
};

// One operand is tokens that have all landed: `a` if `First`, else `b`.
template <bool First>
struct TokenOuterLoader {
  RaggedLoader described;
  TokenPart tokens;

  DISTMM_DEVICE bool a_transposed() const { return true; }
  DISTMM_DEVICE bool b_transposed() const { return true; }
  DISTMM_DEVICE void prefetch() const { described.prefetch(); }

  template <class CTiles, class Params>
  DISTMM_DEVICE auto begin_tile(Coord tile, CTiles& c_tiles, const Params& params) const {
    const auto from = described.begin_tile(tile, c_tiles, params);
    if constexpr (First) {
      return TileSource<GatheredSource, RaggedSource>{{from.a.layout}, from.b};
    } else {
      return TileSource<RaggedSource, GatheredSource>{from.a, {from.b.layout}};
    }
  }

  DISTMM_DEVICE TokenColumns<First> gatherer(Coord tile, const Shape&, KRange k) const {
    return {tokens, First ? tile.row : tile.col, k.begin, tokens.routes.offsets[tile.batch]};
  }
};

}  // namespace distmm
