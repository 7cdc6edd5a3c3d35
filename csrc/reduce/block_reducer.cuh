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

#include "ptx/collective.cuh"
#include "ptx/convert.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// `a.join(b)` makes `a` the join of a and b, where b comes from later threads. It must be
// associative and have no other effect: some lanes compute joins that are then dropped.
template <class S>
concept ReduceOp = __is_trivially_copyable(S) && requires(S& state, const S& next) {
  requires is_same<decltype(state.join(next)), void>;
};

enum class ReducePath { by_size, shuffle, tree };

constexpr int kWarpShuffleMaxWords = 4;

namespace reduction {

// ---- States as words

template <class S>
constexpr int kWords = (sizeof(S) + 3) / 4;

// A state's bytes, padded to move in the widest accesses.
template <int Words>
using Packed = Vector<u32, Words <= 2 ? Words : (Words + 3) / 4 * 4>;

template <class S>
DISTMM_DEVICE Packed<kWords<S>> pack(const S& state) {
  Packed<kWords<S>> words{};
  memcpy(&words, &state, sizeof(S));
  return words;
}

// Overwrites a copy of `any`, since a state need have no default constructor.
template <class S>
DISTMM_DEVICE S unpack(const Packed<kWords<S>>& words, S any) {
  memcpy(static_cast<void*>(&any), &words, sizeof(S));
  return any;
}

// Passes each of a state's words through `exchange`.
template <class S, class Exchange>
DISTMM_DEVICE S map_words(const S& state, Exchange exchange) {
  auto words = pack(state);
  DISTMM_UNROLL
  for (int w = 0; w < kWords<S>; ++w) words[w] = exchange(words[w]);
  return unpack(words, state);
}

// Joins `item(First)` to `item(First + Span - 1)` pairwise, leaving out those from `count` on.
template <int Span, int First = 0, class Item>
DISTMM_DEVICE auto fold(Item item, int count) {
  if constexpr (Span == 1) {
    return item(First);
  } else {
    auto state = fold<Span / 2, First>(item, count);
    if (First + Span / 2 < count) state.join(fold<Span / 2, First + Span / 2>(item, count));
    return state;
  }
}

// How many of `Count` items are in this group of `Span`. A constant wherever it can be.
template <int Count, int Span>
DISTMM_DEVICE int group_size(int group) {
  return Count <= Span ? Count : Count % Span == 0 ? Span : Count - group * Span;
}

// ---- The states behind sum, max and min

template <class T>
concept Integer = sizeof(T) <= 8 && requires(T x) { T(1) % x; };

template <class T>
concept Floating = is_same<T, float> || is_same<T, double> || is_same<T, bf16> || is_same<T, fp16>;

template <class T>
concept Scalar = Integer<T> || Floating<T>;

template <bool Wide, bool Signed>
struct IntegerType;
// clang-format off
template <> struct IntegerType<false, false> { using type = u32; };
template <> struct IntegerType<false, true> { using type = int; };
template <> struct IntegerType<true, false> { using type = u64; };
template <> struct IntegerType<true, true> { using type = i64; };
// clang-format on

// The integer of one or two words that T fits in.
template <class T, bool Signed>
using WholeWords = typename IntegerType<sizeof(T) == 8, Signed>::type;

template <Integer T>
constexpr bool kSigned = T(-1) < T(1);

// Maps a float's bits to a signed integer in the same order, with -0 below +0, and back.
template <class Key>
DISTMM_DEVICE Key flip_negative(Key bits) {
  constexpr int sign = 8 * sizeof(Key) - 1;
  return bits ^ (bits >> sign & ~(Key{1} << sign));
}

// T is u32, u64, float or double.
template <class T>
struct Sum {
  T value;

  DISTMM_DEVICE void join(const Sum& next) { value += next.value; }

  template <int Lanes>
    requires Integer<T>
  DISTMM_DEVICE void redux() {
    if constexpr (sizeof(T) == 4) {
      value = ptx::redux_add<Lanes>(value);
    } else {
      // The low word goes in halves, which leaves room for their carries.
      const u64 low = ptx::redux_add<Lanes>(static_cast<u32>(value) & 0xffff);
      const u64 middle = ptx::redux_add<Lanes>(static_cast<u32>(value) >> 16);
      const u64 high = ptx::redux_add<Lanes>(static_cast<u32>(value >> 32));
      value = low + (middle << 16) + (high << 32);
    }
  }
};

// Key is int, u32, i64 or u64.
template <class Key, bool Largest>
struct Extreme {
  Key value;

  DISTMM_DEVICE void join(const Extreme& next) {
    value = Largest ? greater(value, next.value) : lesser(value, next.value);
  }

  template <int Lanes>
  DISTMM_DEVICE void redux() {
    const auto best = [](auto word) {
      return Largest ? ptx::redux_max<Lanes>(word) : ptx::redux_min<Lanes>(word);
    };
    if constexpr (sizeof(Key) == 4) {
      value = best(value);
    } else {
      // Only the lanes with the best high word compete for the low one.
      const auto own = static_cast<WholeWords<u32, kSigned<Key>>>(value >> 32);
      const auto high = best(own);
      const u32 low = best(own == high ? static_cast<u32>(value) : Largest ? 0u : ~0u);
      value = static_cast<Key>(high) << 32 | low;
    }
  }
};

template <class S>
concept HasRedux = ptx::kHasRedux && requires(S state) { state.template redux<kWarpSize>(); };

// ---- The two paths

// The threads that take part, and their shared memory.
template <int Threads, bool WholeBlock>
struct Team {
  static constexpr int warps = (Threads + kWarpSize - 1) / kWarpSize;

  u32 rank;
  int barrier;
  u32* partials;
  u32* result;

  DISTMM_DEVICE void sync() const {
    if constexpr (warps == 1) {
      ptx::lanes_sync<Threads>();
    } else if constexpr (WholeBlock) {
      ptx::block_sync();
    } else {
      ptx::named_barrier_sync(barrier, warps);
    }
  }

  template <class S>
  DISTMM_DEVICE void post_result(const S& state) const {
    *reinterpret_cast<Packed<kWords<S>>*>(result) = pack(state);
  }

  template <class S>
  DISTMM_DEVICE void await_result(S& state) const {
    sync();  // orders post_result before these reads
    const auto words = *reinterpret_cast<const Packed<kWords<S>>*>(result);
    state = unpack(words, state);
  }
};

// Called by a warp's first `Lanes` lanes. Lane 0 gets the result; with redux, all do.
template <int Lanes, class S>
DISTMM_DEVICE void reduce_lanes(S& state, int lane) {
  if constexpr (HasRedux<S> && Lanes > 1) {
    state.template redux<Lanes>();
  } else {
    DISTMM_UNROLL
    for (int distance = 1; distance < Lanes; distance *= 2) {
      const S next = map_words(state, [=](u32 w) { return ptx::shuffle_down<Lanes>(w, distance); });
      // With a power of two, no join that reaches past the last lane leads to lane 0.
      if ((Lanes & (Lanes - 1)) == 0 || lane + distance < Lanes) state.join(next);
    }
  }
}

// Each warp reduces in registers and posts one entry. The first warp reduces the entries.
template <int Threads, int Words>
struct ShufflePath {
  using Entry = Packed<Words>;
  static constexpr int warps = (Threads + kWarpSize - 1) / kWarpSize;
  static constexpr int partial_words = (warps + 7) / 8 * 8 * Entry::size;

  template <class Team, class S>
  DISTMM_DEVICE static void run(const Team& team, S& state) {
    if constexpr (warps == 1) {
      reduce_lanes<Threads>(state, team.rank);
      if constexpr (!HasRedux<S>) {
        state = map_words(state, [](u32 w) { return ptx::shuffle_first<Threads>(w); });
      }
    } else {
      post_entry(team, state);
      team.sync();  // orders the entries' writes before their reads
      if constexpr (warps * sizeof(Entry) <= sizeof(Bytes16)) {
        // One load fetches all the entries, so no thread need wait for another's result.
        state = fold_entries<4 / Words>(team, 0, state);
        team.sync();  // orders those reads before the next call's writes
      } else {
        // A few joins in one lane take less time than the shuffles that they save.
        constexpr int span = HasRedux<S> && warps > 8 ? 1 : Words == 1 ? 8 : Words <= 4 ? 4 : 1;
        constexpr int lanes = ceil_div(warps, span);
        if (team.rank < lanes) {
          state = fold_entries<span>(team, lanes == 1 ? 0 : team.rank, state);
          reduce_lanes<lanes>(state, team.rank);
          if (team.rank == 0) team.post_result(state);
        }
        team.await_result(state);
      }
    }
  }

 private:
  template <class Team, class S>
  DISTMM_DEVICE static void post_entry(const Team& team, S state) {
    constexpr int last_lanes = Threads - (warps - 1) * kWarpSize;
    const u32 warp = team.rank / kWarpSize, lane = team.rank % kWarpSize;
    if (last_lanes == kWarpSize || warp < warps - 1) {
      reduce_lanes<kWarpSize>(state, lane);
    } else {
      reduce_lanes<last_lanes>(state, lane);
    }
    if (lane == 0) reinterpret_cast<Entry*>(team.partials)[warp] = pack(state);
  }

  template <int Span, class Team, class S>
  DISTMM_DEVICE static S fold_entries(const Team& team, int group, const S& any) {
    const auto words =
        reinterpret_cast<const Vector<u32, Span * Entry::size>*>(team.partials)[group];
    const auto entry = [&](int i) {
      Entry one{};
      DISTMM_UNROLL
      for (int w = 0; w < Words; ++w) one[w] = words[i * Entry::size + w];
      return unpack(one, any);
    };
    return fold<Span>(entry, group_size<warps, Span>(group));
  }
};

// Every thread posts its state. At each step thread i joins the i-th group of `span` neighbours, so
// whole warps drop out. A word of all the states is one row, which makes a group's word one load
// with no bank conflict. Steps read one part of the rows and write the other, by turns.
template <int Threads, int Words>
struct TreePath {
  static constexpr int span = Words <= 8 ? 4 : 2;  // a group must fit in registers
  static constexpr int first_part = (Threads + 3) / 4 * 4;
  static constexpr int row = first_part + (first_part / span + 3) / 4 * 4;
  static constexpr int partial_words = Words * row;

  template <class Team, class S>
  DISTMM_DEVICE static void run(const Team& team, S& state) {
    post(team.partials + team.rank, state);
    team.sync();  // orders the states' writes before the first step's reads
    step<Threads, 0>(team, state);
    team.await_result(state);
  }

 private:
  template <class S>
  DISTMM_DEVICE static void post(u32* column, const S& state) {
    const auto words = pack(state);
    DISTMM_UNROLL
    for (int w = 0; w < Words; ++w) column[w * row] = words[w];
  }

  // Reduces the `Count` states that start at column `From`.
  template <int Count, int From, class Team, class S>
  DISTMM_DEVICE static void step(const Team& team, const S& any) {
    constexpr int groups = ceil_div(Count, span);
    constexpr int to = first_part - From;
    if constexpr (groups == 1) {
      if (team.rank == 0) team.post_result(fold_group<Count>(team.partials + From, 0, any));
    } else {
      if (team.rank < groups) {
        post(team.partials + to + team.rank,
             fold_group<Count>(team.partials + From, team.rank, any));
      }
      // Either barrier orders this step's reads and writes before the next step's.
      if constexpr (groups > kWarpSize) {
        team.sync();
      } else if (team.rank < groups) {
        ptx::lanes_sync<groups>();
      }
      step<groups, to>(team, any);
    }
  }

  template <int Count, class S>
  DISTMM_DEVICE static S fold_group(const u32* columns, int group, const S& any) {
    using Neighbours = Vector<u32, span>;
    Neighbours rows[Words];
    DISTMM_UNROLL
    for (int w = 0; w < Words; ++w) {
      rows[w] = reinterpret_cast<const Neighbours*>(columns + w * row)[group];
    }
    const auto member = [&](int i) {
      Packed<Words> one{};
      DISTMM_UNROLL
      for (int w = 0; w < Words; ++w) one[w] = rows[w][i];
      return unpack(one, any);
    };
    return fold<span>(member, group_size<Count, span>(group));
  }
};

// ---- Shared memory

template <int Threads, int Words, bool Tree>
constexpr int kPartialWords =
    Tree ? TreePath<Threads, Words>::partial_words : ShufflePath<Threads, Words>::partial_words;

template <int PartialWords, int ResultWords>
struct Memory {
  static constexpr int partial_words = PartialWords;
  static constexpr int result_words = ResultWords;
  alignas(16) u32 partials[PartialWords];
  alignas(16) u32 result[ResultWords];
};

template <int Threads, int Words, bool Tree = (Words > kWarpShuffleMaxWords)>
using MemoryFor = Memory<kPartialWords<Threads, Words, Tree>, Packed<Words>::size>;

template <class... S>
constexpr int kMostWords = 1;
template <class S, class... Rest>
constexpr int kMostWords<S, Rest...> =
    kWords<S> < kMostWords<Rest...> ? kMostWords<Rest...> : kWords<S>;

constexpr int kStaticSharedLimit = 48 * 1024;

}  // namespace reduction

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
