// States for BlockReducer::generic. In each, `identity()` stands for no values and `of` for one; a
// thread gathers several with `state.join(State::of(x))`.
#pragma once

#include "ptx/collective.cuh"

namespace distmm {

DISTMM_DEVICE float negative_infinity() { return bit_cast<float>(0xff800000u); }

// Count, mean and variance, without the cancellation of a sum of squares. T is float or double.
// A NaN among the values makes the mean and the variance NaN.
template <class T = float>
struct Welford {
  T count;
  T mean;
  T m2;  // the sum of squared distances from the mean

  DISTMM_DEVICE static Welford identity() { return {0, 0, 0}; }
  // x - x is 0, or NaN where x is not finite.
  DISTMM_DEVICE static Welford of(T x) { return {1, x, x - x}; }

  DISTMM_DEVICE void join(const Welford& next) {
    const T total = count + next.count;
    const T distance = next.mean - mean;
    const T shift = distance * (next.count / greater(total, T{1}));
    // Grouped so that an empty side gives 0 even where the distance's square would overflow.
    m2 += next.m2 + shift * (distance * count);
    mean += shift;
    count = total;
  }

  // Of the population, as in LayerNorm.
  DISTMM_DEVICE T variance() const { return m2 / count; }
};

// The largest value and its index. NaN beats every number, and among equals the lowest index wins,
// whichever thread holds it. T is float or double, and Index is int or i64.
template <class T = float, class Index = int>
struct ArgMax {
  static_assert(is_same<T, float> || is_same<T, double>, "ArgMax compares floats or doubles");
  static_assert(is_same<Index, int> || is_same<Index, i64>, "ArgMax's index is an int or an i64");
  static constexpr Index no_index = ~(Index{1} << (8 * sizeof(Index) - 1));

  T value;
  Index index;

  DISTMM_DEVICE static ArgMax identity() { return {negative_infinity(), no_index}; }
  DISTMM_DEVICE static ArgMax of(T x, Index at) { return {x, at}; }

  DISTMM_DEVICE void join(const ArgMax& next) {
    // `&` and `|` leave no branches between the shuffles.
    const bool keeps = (value != value) | (value >= next.value);
    const bool yields = (next.value != next.value) | (next.value >= value);
    const bool replace = yields & (!keeps | (next.index < index));
    value = replace ? next.value : value;
    index = replace ? next.index : index;
  }
};

// A softmax's denominator in one pass. A value of -infinity has no weight beside a finite one. A
// NaN makes both results NaN.
struct OnlineSoftmax {
  float max;
  float sum;  // of exp(x - max)

  DISTMM_DEVICE static OnlineSoftmax identity() { return {negative_infinity(), 0}; }
  DISTMM_DEVICE static OnlineSoftmax of(float x) { return {x, 1}; }

  DISTMM_DEVICE void join(const OnlineSoftmax& next) {
    const bool rises = next.max > max;
    // Equal infinities have no difference to take.
    const float gap = next.max == max ? 0 : rises ? max - next.max : next.max - max;
    sum = (rises ? next.sum : sum) + (rises ? sum : next.sum) * ptx::exp(gap);
    max = rises ? next.max : max;
  }

  DISTMM_DEVICE float probability(float x) const { return ptx::exp(x - max) / sum; }
  DISTMM_DEVICE float log_sum_exp() const { return max + ptx::log(sum); }
};

}  // namespace distmm
