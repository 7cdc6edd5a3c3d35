// Asks the compiler about a writer from outside the tree: whether it keeps the contract, and what
// its parameters are. The host reports the first assertion that fails, with the writer's name.
#pragma once

#include "writers/output_writer.cuh"

namespace distmm {
template <class Reduction, class WireType, class Extra>
class PeerWriter;
}

namespace distmm::user_writer {

// A writer is named either as a type or as a template: over the result's element or, if it sends to
// peers, over the reduction.
template <class Element, class W>
W named();
template <class Element, template <class> class W>
W<Element> named();

// Enough of an accumulator to check signatures against, whatever the architecture. Every writer
// takes a tile of this width.
struct AnyAccumulator {
  using Tile = TileShape<128, 256, 1>;
  static constexpr int warps = 8;
  static constexpr int fragment_cols = 2;
  template <int First, int Cols, class Visit>
  DISTMM_DEVICE void for_each_fragment(Visit&&) const {}
  DISTMM_DEVICE void release() const {}
};

// The name is ambiguous in `Both` exactly if W has a `send`, of any signature.
struct Send {
  int send;
};
template <class W>
struct Both : W, Send {};
template <class W>
concept NamesSend = !__is_final(W) && !requires { &Both<W>::send; };

template <class W>
using CTilesOf = typename W::template CTiles<AnyAccumulator>;

template <class W, class Element, int Peers = 1>
struct Checked {
  static_assert(
      requires { bool{W::needs_sync}; }, "writer: lacks static constexpr bool needs_sync");
  static_assert(requires { int{W::num_peers}; }, "writer: lacks static constexpr int num_peers");
  static_assert(W::num_peers == Peers,
                "writer: must have num_peers = 1, or else what PeerWriter gives it");
  static_assert(requires { typename W::Params; }, "writer: lacks the type Params");
  static_assert(
      requires { typename CTilesOf<W>; }, "writer: lacks template <class Stage> struct CTiles");
  static_assert(requires(CTilesOf<W> c) { c.init(); }, "writer: lacks init() in its CTiles");
  static_assert(WritesTiles<W, AnyAccumulator>,
                "writer: lacks a static "
                "write_batched(c_tma_ops, c_tiles, stage, tile_coord, shape, alpha, params)");
  static_assert(!NamesSend<W> || HasStoreWarp<W, AnyAccumulator>,
                "writer: has a send, but not a static "
                "send(c_tma_ops, c_tiles, tile_coord, shape, last, params)");
  static_assert(!W::needs_sync || HasEnter<W, AnyAccumulator>,
                "writer: sets needs_sync, but lacks a static bool enter(c_tiles, params)");
  static_assert(!W::needs_sync || HasCollect<W, AnyAccumulator>,
                "writer: sets needs_sync, but lacks a static collect(c_tiles, params)");
  static_assert(!W::needs_sync || HasLeave<W, AnyAccumulator>,
                "writer: sets needs_sync, but lacks a static leave(c_tiles, params)");
  static_assert(
      !requires { typename W::Stored; } ||
          requires { requires is_same<typename W::Stored, Element>; },
      "writer: has a Stored type other than the result's; choose that with out_dtype");

  using Params = typename W::Params;
  // In bytes: of a stored element, of what goes with each cell, and of the Params that we fill.
  static constexpr int itemsize = sizeof(Element), extra = 0, inherited = 0;
};

template <class Reduction, class Wire, class Extra>
PeerWriter<Reduction, Wire, Extra> peer_base(const PeerWriter<Reduction, Wire, Extra>*);

template <class W, class Reduction>
struct CheckedForPeers {
  static_assert(
      requires(W* writer) { peer_base(writer); },
      "writer: must be a template <class Reduction> that derives from PeerWriter<Reduction>");
  using Base = decltype(peer_base(static_cast<W*>(nullptr)));
  using Params = typename Checked<W, typename Base::Wire, Reduction::ranks>::Params;
  static_assert(W::needs_sync, "writer: must keep the needs_sync that PeerWriter gives it");
  static_assert(__is_base_of(typename Base::Params, Params),
                "writer: must derive its Params from PeerWriter's");
  static_assert(__INTADDR__(&((Params*)0)->Base::Params::exchange) == 0,
                "writer: must have PeerWriter's Params as the first base of its own");
  static_assert(__is_base_of(CTilesOf<Base>, CTilesOf<W>),
                "writer: must derive its CTiles from PeerWriter's");
  static_assert(HasStoreWarp<W, AnyAccumulator>,
                "writer: lacks a static send(c_tma_ops, c_tiles, tile_coord, shape, last, params)");

  static constexpr int itemsize = sizeof(typename Base::Wire), extra = Base::extra_bytes;
  static constexpr int inherited = sizeof(typename Base::Params);
};

// How many columns of the product make one of the result.
template <class W>
constexpr int narrowing() {
  if constexpr (requires { W::Epilogue::output_cols(0); }) {
    return AnyAccumulator::Tile::cols / W::Epilogue::output_cols(AnyAccumulator::Tile::cols);
  } else {
    return 1;
  }
}

template <class Params>
constexpr int bias_offset() {
  if constexpr (requires(Params params) { params.bias = nullptr; }) {
    return __INTADDR__(&((Params*)0)->bias);
  } else {
    return sizeof(Params);
  }
}

template <class Member>
constexpr bool is_pointer = requires(Member member) { member = nullptr; };

template <class T>
T pointee(const T*);

// Where a number's type, or the type that a pointer points to, comes in the list; else its length.
template <class Member, class... Types>
constexpr int place_among() {
  if constexpr (is_pointer<Member>) {
    return place_among<decltype(pointee(Member{})), Types...>();
  } else {
    int place = 0;
    (void)((is_same<const Member, const Types> || (++place, false)) || ...);
    return place;
  }
}

DISTMM_DEVICE void do_nothing() {}

}  // namespace distmm::user_writer
