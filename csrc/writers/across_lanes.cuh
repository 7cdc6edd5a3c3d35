// What a writer can do along a tile's rows without knowing which thread holds which value.
//
// Only this file knows what every accumulator has in common. Four neighbouring lanes share a row,
// each with two of every eight columns, and a thread's rows are 8 apart. A thread's fragments come
// in squares of 16 x 16: top left, bottom left, top right, bottom right. Squares come down each
// strip of 16 columns in turn.
#pragma once

#include "writers/output_writer.cuh"

namespace distmm {

namespace detail {

constexpr int kRowLanes = 4;

template <class Stage>
constexpr int kRowsOfThread = Stage::Tile::rows / Stage::warps * kRowLanes / kWarpSize;

// On a whole warp: the value of that lane among the four that share this one's rows.
template <class T>
DISTMM_DEVICE T from_row_lane(T value, int lane) {
  const int source = ptx::lane_index() / kRowLanes * kRowLanes + lane;
  return bit_cast<T>(ptx::warp_broadcast(bit_cast<int>(value), source));
}

// An index that varies would move the array out of registers.
template <class T, int N>
DISTMM_DEVICE T pick(const T (&values)[N], int index) {
  T value = values[0];
  DISTMM_UNROLL
  for (int i = 1; i < N; ++i) value = i == index ? values[i] : value;
  return value;
}

// A source (see epilogue/epilogue.cuh) whose column c is `map(row, Factor * c, group)`, where
// `group` holds that many neighbours of `finish`'s output.
template <int Factor, class Stage, class Finish, class Map>
struct Groups {
  static_assert(Stage::fragment_cols == 2);
  Stage& stage;
  Finish& finish;
  Map& map;

  template <int First, int Cols, class Visit>
  DISTMM_DEVICE void for_each_fragment(Visit&& visit) const {
    constexpr int count = 2 * kRowsOfThread<Stage>;  // of a strip's fragments
    Vector<float, 2> held[Factor * count];
    int rows[count], next = 0;
    stage.template for_each_fragment<Factor * First, Factor * 16>(
        [&](int row, int col, auto fragment) {
          rows[next % count] = row;
          held[next++] = finish(row, col, fragment);
        });
    DISTMM_UNROLL
    for (int i = 0; i < count; ++i) {
      const int half = i / 2 % 2, col = First + half * 8 + ptx::lane_index() % kRowLanes * 2;
      Vector<float, 2> own[Factor];
      DISTMM_UNROLL
      for (int j = 0; j < Factor; ++j) {
        const int eighth = half * Factor + j;
        own[j] = held[eighth / 2 * count + (i & ~2) + eighth % 2 * 2];
      }
      Vector<float, Factor> groups[2];
      transpose(own, groups);
      visit(rows[i], col,
            Vector<float, 2>{map(rows[i], Factor * col, groups[0]),
                             map(rows[i], Factor * (col + 1), groups[1])});
    }
    if constexpr (Cols > 16) for_each_fragment<First + 16, Cols - 16>(visit);
  }

 private:
  // Each of a row's lanes has every fourth fragment of a run, and gets `Factor` neighbouring ones.
  // The lanes start at different fragments, so that in each step no two need the same lane.
  DISTMM_DEVICE static void transpose(const Vector<float, 2> (&own)[Factor],
                                      Vector<float, Factor> (&groups)[2]) {
    const int lane = ptx::lane_index() % kRowLanes, start = lane * Factor / kRowLanes;
    float found[2][Factor];
    DISTMM_UNROLL
    for (int step = 0; step < Factor; ++step) {
      const auto offered = pick(own, (lane + Factor - step) % Factor);
      const int source = (lane * Factor + (start + step) % Factor) % kRowLanes;
      for (int j = 0; j < 2; ++j) found[j][step] = from_row_lane(offered[j], source);
    }
    DISTMM_UNROLL
    for (int i = 0; i < 2 * Factor; ++i) {
      groups[i / Factor][i % Factor] = pick(found[i % 2], (i / 2 + Factor - start) % Factor);
    }
  }
};

}  // namespace detail

// One value for each run of `Cols` columns in each of this thread's rows.
template <class T, class Stage, int Cols>
class RowValues {
 public:
  // Takes the place of any of this thread's fragments.
  DISTMM_DEVICE T operator()(int row, int col) const {
    return detail::pick(values_, index(row, col));
  }

  template <class Value, class Combine>
  DISTMM_DEVICE RowValues(Stage& stage, T start, Value& value, Combine& combine) {
    DISTMM_UNROLL
    for (T& each : values_) each = start;
    stage.template for_each_fragment<0, Stage::Tile::cols>([&](int row, int col, auto fragment) {
      const T own = value(row, col, fragment);
      DISTMM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (i == index(row, col)) values_[i] = combine(values_[i], own);
      }
    });
    DISTMM_UNROLL
    for (int i = 0; i < 2 * kCount; ++i) {
      const int other = ptx::lane_index() % detail::kRowLanes ^ (1 + i % 2);
      values_[i / 2] = combine(values_[i / 2], detail::from_row_lane(values_[i / 2], other));
    }
  }

 private:
  static_assert(sizeof(T) == 4, "reduce_rows takes a type of 32 bits");
  static_assert(Cols % 8 == 0 && Stage::Tile::cols % Cols == 0, "a tile has whole runs");
  static constexpr int kRows = detail::kRowsOfThread<Stage>;
  static constexpr int kCount = Stage::Tile::cols / Cols * kRows;

  DISTMM_DEVICE static int index(u32 row, u32 col) { return col / Cols * kRows + row / 8 % kRows; }

  T values_[kCount];
};

// On all the accumulator's warps: combines `value(row, col, fragment)` over each run of `Cols`
// columns in each row. `combine` is associative and commutative, and `start` is its identity.
template <int Cols, class T, class Stage, class Value, class Combine>
DISTMM_DEVICE RowValues<T, Stage, Cols> reduce_rows(Stage& stage, T start, Value&& value,
                                                    Combine&& combine) {
  return {stage, start, value, combine};
}

}  // namespace distmm
