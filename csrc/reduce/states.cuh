// What a reduction's state is, how it moves as words, and the states behind sum, max and min.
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

}  // namespace reduction
}  // namespace distmm
