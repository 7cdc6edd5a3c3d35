// The two ways in which a block joins its threads' states, and the shared memory that they take.
#pragma once

#include "reduce/states.cuh"

namespace distmm {

enum class ReducePath { by_size, shuffle, tree };

constexpr int kWarpShuffleMaxWords = 4;

namespace reduction {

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
        // Predicated, a fold this short would be most of what the other warps issue. A barrier for
        // the whole first warp keeps it behind a branch that doesn't diverge.
        constexpr bool whole_warp = HasRedux<S> && lanes == 1;
        if (team.rank < (whole_warp ? kWarpSize : lanes)) {
          if constexpr (whole_warp) ptx::lanes_sync<kWarpSize>();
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

// Every thread posts its state. At each level thread i joins the i-th group of `span` neighbours,
// so whole warps drop out. A word of all the states is one row, which makes a group's word one load
// with no bank conflict. Levels read one part of the rows and write the other, by turns.
template <int Threads, int Words>
struct TreePath {
  static constexpr int span = Words <= 8 ? 4 : 2;  // a group must fit in registers
  static constexpr int first_part = (Threads + 3) / 4 * 4;
  static constexpr int row = first_part + (first_part / span + 3) / 4 * 4;
  static constexpr int partial_words = Words * row;

  template <class Team, class S>
  DISTMM_DEVICE static void run(const Team& team, S& state) {
    post(team.partials + team.rank, state);
    team.sync();  // orders the states' writes before the first level's reads
    fold_level<Threads, 0>(team, state);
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
  DISTMM_DEVICE static void fold_level(const Team& team, const S& any) {
    constexpr int groups = ceil_div(Count, span);
    constexpr int to = first_part - From;
    if constexpr (groups == 1) {
      if (team.rank == 0) team.post_result(fold_group<Count>(team.partials + From, 0, any));
    } else {
      if (team.rank < groups) {
        post(team.partials + to + team.rank,
             fold_group<Count>(team.partials + From, team.rank, any));
      }
      // Either barrier orders this level's reads and writes before the next level's.
      if constexpr (groups > kWarpSize) {
        team.sync();
      } else if (team.rank < groups) {
        ptx::lanes_sync<groups>();
      }
      fold_level<groups, to>(team, any);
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
}  // namespace distmm
