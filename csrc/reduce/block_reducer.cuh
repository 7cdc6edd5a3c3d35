// Reduces one value a thread across a block, or across some of its warps, and gives every thread
// the same bits. docs/block-reducer.md is the manual.
//
//   BlockReducer<256> reducer;                    // the whole block, in static shared memory
//   const float total = reducer.sum(x);
//   reducer.generic(state);                       // any type with `void join(const S& next)`
//
//   ReducerScratch<128, float, Welford<float>> scratch;     // in the caller's shared memory
//   BlockReducer reducer(scratch, barrier, first_warp);     // four warps, on a named barrier
//
// States join in thread order, pairwise: 0 with 1, 2 with 3, then those pairs, and so on.
//
// Calls may follow each other with no barrier between them. A call reads the scratch's `partials`
// only before its last barrier, and writes its `result` only after its first.
#pragma once

#include "reduce/paths.cuh"

namespace distmm {

// Shared memory in which `Threads` threads can reduce any of `States`, or anything smaller. It
// needs no initialisation.
template <int Threads, class... States>
struct ReducerScratch {
  // The shuffle path's entries are padded, so with few threads they can outgrow a tree.
  static constexpr int words = reduction::kMostWords<States...>;
  static constexpr int entries = reduction::kPartialWords<Threads, words, false>;
  static constexpr int by_size = reduction::MemoryFor<Threads, words>::partial_words;
  reduction::Memory<(entries > by_size ? entries : by_size), reduction::Packed<words>::size> memory;
};

template <int BLOCK_SIZE, class Scratch = void>
class BlockReducer {
  static_assert(1 <= BLOCK_SIZE && BLOCK_SIZE <= 1024, "BLOCK_SIZE must be from 1 to 1024");
  static constexpr bool whole_block = is_same<Scratch, void>;

 public:
  // For all the threads of a one-dimensional block of BLOCK_SIZE.
  BlockReducer()
    requires whole_block
  = default;

  // For the BLOCK_SIZE threads from warp `first_warp` on: whole warps, unless they end the block.
  // While they reduce, no other thread may use `scratch` or named barrier `barrier` (0 to 15).
  template <class... States>
  DISTMM_DEVICE BlockReducer(ReducerScratch<BLOCK_SIZE, States...>& scratch, int barrier,
                             int first_warp = 0)
      : scratch_(&scratch), barrier_(barrier), first_warp_(first_warp) {
    static_assert(!whole_block, "let the type be deduced: BlockReducer reducer(scratch, barrier)");
  }

  // Integers wrap. bf16 and fp16 are summed as floats and rounded once.
  template <reduction::Scalar T>
  DISTMM_DEVICE T sum(T value) const {
    if constexpr (reduction::Floating<T>) {
      using Wide = decltype(ptx::widen(value));
      return ptx::round_to<T>(reduced(reduction::Sum<Wide>{ptx::widen(value)}));
    } else {
      using Wide = reduction::WholeWords<T, false>;
      return static_cast<T>(reduced(reduction::Sum<Wide>{static_cast<Wide>(value)}));
    }
  }

  // In max and min, any NaN makes the result NaN, and -0 is less than +0.
  template <reduction::Scalar T>
  DISTMM_DEVICE T max(T value) const {
    return extreme<true>(value);
  }

  template <reduction::Scalar T>
  DISTMM_DEVICE T min(T value) const {
    return extreme<false>(value);
  }

  // Replaces each thread's state with the join of all of them.
  template <ReducePath Path = ReducePath::by_size, class S>
  DISTMM_DEVICE void generic(S& state) const {
    static_assert(ReduceOp<S>, "a state is trivially copyable and has `void join(const S& next)`");
    constexpr int words = reduction::kWords<S>;
    constexpr bool tree = (Path == ReducePath::by_size ? path<S>() : Path) == ReducePath::tree;
    auto& memory = memory_for<reduction::MemoryFor<BLOCK_SIZE, words, tree>>();
    const u32 rank = ptx::thread_index() - (whole_block ? 0 : first_warp_ * kWarpSize);
    const reduction::Team<BLOCK_SIZE, whole_block> team{rank, barrier_, memory.partials,
                                                        memory.result};
    if constexpr (tree) {
      reduction::TreePath<BLOCK_SIZE, words>::run(team, state);
    } else {
      reduction::ShufflePath<BLOCK_SIZE, words>::run(team, state);
    }
  }

  // The path that generic takes for S. Shuffles also serve where static memory can't hold the tree.
  template <class S>
  DISTMM_DEVICE static constexpr ReducePath path() {
    constexpr int words = reduction::kWords<S>;
    constexpr bool fits = !whole_block || sizeof(reduction::MemoryFor<BLOCK_SIZE, words>) <=
                                              reduction::kStaticSharedLimit;
    return words > kWarpShuffleMaxWords && fits ? ReducePath::tree : ReducePath::shuffle;
  }

 private:
  template <class Needed>
  DISTMM_DEVICE auto& memory_for() const {
    if constexpr (whole_block) {
      return ptx::static_shared<Needed>();
    } else {
      using Given = decltype(Scratch::memory);
      static_assert(Needed::partial_words <= Given::partial_words &&
                        Needed::result_words <= Given::result_words,
                    "the scratch is too small: name this type among ReducerScratch's States");
      return scratch_->memory;
    }
  }

  template <class S>
  DISTMM_DEVICE auto reduced(S state) const {
    generic(state);
    return state.value;
  }

  // Floats compare as integers, which a warp reduces in one instruction.
  template <bool Largest, class T>
  DISTMM_DEVICE T extreme(T value) const {
    if constexpr (reduction::Floating<T>) {
      const auto wide = ptx::widen(value);
      using Key = reduction::WholeWords<T, true>;
      // The key that beats all others, which is itself the key of a NaN.
      constexpr Key lowest = Key{1} << (8 * sizeof(Key) - 1);
      constexpr Key nan = Largest ? ~lowest : lowest;
      const Key key = wide != wide ? nan : reduction::flip_negative(bit_cast<Key>(wide));
      const Key best = reduction::flip_negative(extreme<Largest>(key));
      return ptx::round_to<T>(bit_cast<decltype(ptx::widen(value))>(best));
    } else {
      using Key = reduction::WholeWords<T, reduction::kSigned<T>>;
      return static_cast<T>(reduced(reduction::Extreme<Key, Largest>{static_cast<Key>(value)}));
    }
  }

  Scratch* scratch_ = nullptr;
  int barrier_ = 0;
  int first_warp_ = 0;
};

template <int Threads, class... States>
BlockReducer(ReducerScratch<Threads, States...>&, int, int = 0)
    -> BlockReducer<Threads, ReducerScratch<Threads, States...>>;

}  // namespace distmm
