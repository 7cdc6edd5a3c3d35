// The loaders that read tokens from where their routes say, so that no sorted copy of them is made.
// Hopper's TMA can't gather rows, so all lanes of the load warp copy them, and the tile must be
// `gathered` (gemm/tile.cuh). See gemm/loader.cuh.
#pragma once

#include "experts/pull.cuh"
#include "gemm/ragged_loader.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/collective.cuh"
#include "writers/destination.cuh"

namespace distmm {

// One of the parts that lie side by side in each token's row.
struct TokenPart {
  Routes routes;
  const u8* first;    // no row starts before it, or more than 2^32 vectors after it
  int offset, bytes;  // whole vectors. FP8 is followed by its scales.

  // A lane holds a row as its distance from `first`, which takes one shuffle to share.
  DISTMM_DEVICE u32 distance(int row) const { return u64(routes.rows[row].token - first) / 16; }
  DISTMM_DEVICE const u8* start(int byte) const { return first + (offset + byte); }
};

// What an operand that TMA doesn't load has of an OperandSource.
struct GatheredSource {
  const OperandLayout& layout;

  template <int Panels>
  DISTMM_DEVICE int lines() const {
    return 0;
  }
  template <int Panels, int Blocks>
  DISTMM_DEVICE void load(u8 (*)[kPanelBytes], ptx::Mbarrier&, int, int) const {}

  // Eight lanes copy a line, so the warp takes 32 lines in eight steps. In the ith, the lanes of a
  // line get its row from the ith of them.
  DISTMM_DEVICE static int line() { return u32(ptx::lane_index()) / 8; }
  DISTMM_DEVICE static int byte() { return u32(ptx::lane_index()) % 8 * 16; }
  DISTMM_DEVICE static int held_line() { return u32(ptx::lane_index()) % 8 * 4 + line(); }

  // Calls `copy(step, to, from)` for those steps. `start` is this lane's place in the first row.
  template <class Copy>
  DISTMM_DEVICE static void for_each_step(u8* lines, const u8* start, u32 distance, Copy&& copy) {
    u8* const even = lines + line() * kSwizzleBytes + SharedCell::swizzled(line(), byte());
    u8* const odd = lines + line() * kSwizzleBytes + SharedCell::swizzled(line() + 4, byte());
    DISTMM_UNROLL
    for (int step = 0; step < 8; ++step) {
      copy(step, (step % 2 ? odd : even) + step * 4 * kSwizzleBytes,
           start + u64{u32(ptx::run_broadcast<8>(distance, step))} * 16);
    }
  }
};

// The tile's rows are tokens.
template <class Element, int Rows>
struct TokenRows : GatheredSource {
  static constexpr int runs = Rows / kWarpSize;

  const TokenPart& tokens;
  int count;
  Vector<u32, runs> distances;  // the last row that exists stands for those after it

  DISTMM_DEVICE TokenRows with(const OperandLayout&) const { return *this; }

  // On the whole warp, for one run of lines.
  template <class T>
  DISTMM_DEVICE ScaleRun<T> scales(u32 line) const {
    u32 held = distances[0];
    DISTMM_UNROLL
    for (int i = 1; i < runs; ++i) held = line >= i * kWarpSize ? distances[i] : held;
    const u32 distance = ptx::warp_broadcast(held, line % 4 * 8 + line % kWarpSize / 4);
    return {reinterpret_cast<const T*>(tokens.start(tokens.bytes) + u64{distance} * 16), sizeof(T)};
  }

  // On the whole warp. It leaves a run of rows that don't exist as it is. The loop stays one, since
  // FP8 leaves this warp few registers.
  template <int Panels>
  DISTMM_DEVICE void gather(u8 (*panels)[kPanelBytes], int k) const {
    const int at = k * sizeof(Element) + byte();
    const u8* const start = ptx::opaque(tokens.start(at));
    Vector<u32, runs> left = distances;
    DISTMM_NO_UNROLL
    for (int first = 0; first < count; first += kWarpSize) {
      for_each_step(reinterpret_cast<u8*>(panels) + first * kSwizzleBytes, start, left[0],
                    [&](int, u8* to, const u8* from) {
                      ptx::copy_vector_async(to, from, at < tokens.bytes);
                    });
      DISTMM_UNROLL
      for (int i = 1; i < runs; ++i) left[i - 1] = left[i];
    }
  }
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
    const int count =
        ptx::redux_max<kWarpSize>(lesser(Rows, tokens.routes.offsets[tile.batch] - tile.row));
    const auto row = [&](int i) {
      return tile.row + lesser(i * kWarpSize + GatheredSource::held_line(), count - 1);
    };
    TokenRows<Element, Rows> a{{layout}, tokens, count};
    DISTMM_UNROLL
    for (int i = 0; i < Rows / kWarpSize; ++i) a.distances[i] = tokens.distance(row(i));
    if (pull.drawn) {
      DISTMM_NO_UNROLL
      for (int i = 0; i * kWarpSize < count; ++i) {
        pull.wait(tokens.routes.rows[row(i)]);
      }
      ptx::warp_sync();  // each lane's acquires precede every lane's copies
    }
    const auto b = described.source(tile).b;
    return TileSource<decltype(a), decltype(b)>{a, b};
  }
};

// The tile's K is tokens, of 16-bit values. Those from `end` on become zeros.
class TokenColumns : public GatheredSource {
 public:
  DISTMM_DEVICE TokenColumns(const OperandLayout& layout, const TokenPart& tokens, int first,
                             int end)
      : GatheredSource{layout}, tokens_(tokens), first_(first * 2), end_(end) {}

  DISTMM_DEVICE TokenColumns with(const OperandLayout&) const { return *this; }

  // On the whole warp. It reads each k-block's routes while it copies the k-block before.
  template <int Panels>
  DISTMM_DEVICE void gather(u8 (*panels)[kPanelBytes], int k) const {
    if (k != ahead_) read_routes(k);
    const u32 distances[2] = {next_[0], next_[1]};
    read_routes(k + kPanelSide);
    const int at = first_ + byte(), lines = end_ - k - line();
    const u8* const start = ptx::opaque(tokens_.start(at));
    DISTMM_UNROLL
    for (int run = 0; run < 2; ++run) {
      u8* const first = panels[0] + run * kWarpSize * kSwizzleBytes;
      for_each_step(first, start, distances[run], [&](int step, u8* to, const u8* from) {
        DISTMM_UNROLL
        for (int i = 0; i < Panels; ++i) {
          const bool exists =
              run * kWarpSize + 4 * step < lines && at + i * kSwizzleBytes < tokens_.bytes;
          ptx::copy_vector_async(to + i * kPanelBytes, from + i * kSwizzleBytes, exists);
        }
      });
    }
  }

 private:
  DISTMM_DEVICE void read_routes(int k) const {
    DISTMM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = k + i * kWarpSize + held_line();
      next_[i] = row < end_ ? tokens_.distance(row) : 0;
    }
    ahead_ = k;
  }

  const TokenPart& tokens_;
  int first_, end_;
  mutable int ahead_ = -1;
  mutable u32 next_[2] = {};
};

// As a RaggedLoader, but one operand is tokens that have all landed: `a` if `First`, else `b`.
template <bool First>
struct TokenOuterLoader {
  TensorLoader tensors;
  TokenPart tokens;

  DISTMM_DEVICE bool a_transposed() const { return true; }
  DISTMM_DEVICE bool b_transposed() const { return true; }
  DISTMM_DEVICE void prefetch() const { tensors.prefetch(); }

  template <class CTiles, class Params>
  DISTMM_DEVICE auto begin_tile(Coord tile, CTiles&, const Params&) const {
    const TileSource<> from = tensors.source(tile);
    const TokenColumns gathered(tensors.a, tokens, First ? tile.row : tile.col, tile.batch);
    if constexpr (First) {
      return TileSource<TokenColumns, RaggedSource>{gathered, {from.b}};
    } else {
      return TileSource<RaggedSource, TokenColumns>{{from.a}, gathered};
    }
  }
};

}  // namespace distmm
