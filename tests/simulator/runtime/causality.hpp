// The ISA's causality order, as vector clocks. An actor is a thread, or a sequence of asynchronous
// operations that complete in order.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "instructions.hpp"

namespace model {

// A point in an actor's life. Times start at 1, so everyone knows the default.
struct Stamp {
  u32 actor = 0, time = 0;
  bool operator==(const Stamp&) const = default;
};

// For each actor, the latest time known. Immutable, so that the lanes of a warp share one.
using Clock = std::shared_ptr<const std::vector<u32>>;

// All that precedes some operation.
struct View {
  Clock seen;
  Stamp self;

  bool knows(Stamp stamp) const {
    if (stamp.time == 0 || (stamp.actor == self.actor && stamp.time <= self.time)) return true;
    return seen && stamp.actor < seen->size() && stamp.time <= (*seen)[stamp.actor];
  }

  // Returns what precedes this point, which excludes whatever the actor does next.
  View release() {
    View before = *this;
    ++self.time;
    return before;
  }

  void acquire(const View& other);
};

// Gathers views into one clock.
class Union {
 public:
  void add(Stamp stamp) {
    if (times_.size() <= stamp.actor) times_.resize(stamp.actor + 1);
    times_[stamp.actor] = std::max(times_[stamp.actor], stamp.time);
  }

  void add(const View& view) {
    if (view.seen && view.seen != last_) {
      const std::vector<u32>& times = *(last_ = view.seen);
      const size_t common = std::min(times_.size(), times.size());
      for (size_t i = 0; i < common; ++i) times_[i] = std::max(times_[i], times[i]);
      times_.insert(times_.end(), times.begin() + common, times.end());
    }
    add(view.self);
  }

  Clock take() {
    last_ = nullptr;
    return std::make_shared<const std::vector<u32>>(std::move(times_));
  }

 private:
  std::vector<u32> times_;
  Clock last_;
};

inline void View::acquire(const View& other) {
  if (knows(other.self)) return;
  // Lane after lane asks the same question.
  static struct {
    Clock mine;
    View theirs;
    Clock both;
  } last;
  if (last.mine != seen || last.theirs.seen != other.seen || last.theirs.self != other.self) {
    Union both;
    both.add(View{seen, {}});
    both.add(other);
    last = {seen, other, both.take()};
  }
  seen = last.both;
}

}  // namespace model
