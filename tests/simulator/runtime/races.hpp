// Remembers who accessed each byte, and fails when two accesses that conflict are not ordered.
#pragma once

#include <unordered_map>
#include <vector>

#include "causality.hpp"

namespace model {

struct Access {
  Stamp stamp;
  const void* pc;
  bool write = false;
  bool strong = false;  // strong accesses don't race with each other
  bool async = false;   // through the async proxy
  u16 bytes = 0;        // which, of a unit of 16
};

// The proxy fences executed on one state space.
class ProxyFences {
 public:
  void add(const View& fence) { by_actor_[fence.self.actor].push_back(fence); }
  bool between(Stamp earlier, const View& later) const;

 private:
  std::unordered_map<u32, std::vector<View>> by_actor_;
};

// A block's shared memory, or one allocation of global memory.
class Region {
 public:
  Region(const void* base, size_t size, const ProxyFences& fences);

  bool holds(const void* address, size_t bytes) const {
    const size_t offset = uintptr_t(address) - base_;
    return offset < size_ && bytes <= size_ - offset;
  }

  size_t size() const { return size_; }
  void resize(size_t size) { size_ = size; }

  // `before` is what precedes the access.
  void touch(const void* address, size_t bytes, const View& before, Access access);

  bool races_allowed = false;

 private:
  struct Unit {
    std::vector<Access> writes, reads;
  };

  void check(std::vector<Access>& history, const View& before, const Access& access) const;

  uintptr_t base_;
  size_t size_;
  const ProxyFences& fences_;
  std::vector<Unit> units_;
};

}  // namespace model
