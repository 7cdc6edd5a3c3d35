#include "races.hpp"

#include "machine.hpp"

namespace model {
namespace {

std::string describe(const Access& access) {
  return text("  a %s by %s at %s", access.write ? "write" : "read",
              name(access.stamp.actor).c_str(), locate(access.pc).c_str());
}

[[noreturn]] void conflict(const char* what, const Access& earlier, const Access& later) {
  fail(text("%s\n%s\n%s", what, describe(earlier).c_str(), describe(later).c_str()));
}

}  // namespace

bool ProxyFences::between(Stamp earlier, const View& later) const {
  const auto any_of = [&](const std::vector<View>& fences) {
    return std::any_of(fences.rbegin(), fences.rend(), [&](const View& fence) {
      return fence.knows(earlier) && later.knows(fence.self);
    });
  };
  const auto own = by_actor_.find(earlier.actor);
  if (own != by_actor_.end() && any_of(own->second)) return true;
  return std::any_of(by_actor_.begin(), by_actor_.end(),
                     [&](const auto& entry) { return any_of(entry.second); });
}

Region::Region(const void* base, size_t size, const ProxyFences& fences)
    : base_(uintptr_t(base)), size_(size), fences_(fences) {}

void Region::touch(const void* address, size_t bytes, const View& before, Access access) {
  if (races_allowed) return;
  units_.resize(size_ / 16 + 2);
  for (uintptr_t at = uintptr_t(address), end = at + bytes; at < end; at = (at | 15) + 1) {
    const size_t count = std::min(end, (at | 15) + 1) - at;
    access.bytes = ((1 << count) - 1) << at % 16;
    Unit& unit = units_[at / 16 - base_ / 16];
    check(unit.writes, before, access);
    if (access.write) check(unit.reads, before, access);
    std::vector<Access>& history = access.write ? unit.writes : unit.reads;
    if (!history.empty() && history.back().stamp == access.stamp &&
        history.back().pc == access.pc) {
      history.back().bytes |= access.bytes;
    } else {
      history.push_back(access);
    }
  }
}

void Region::check(std::vector<Access>& history, const View& before, const Access& access) const {
  for (Access& earlier : history) {
    if (!(earlier.bytes & access.bytes)) continue;
    if (!before.knows(earlier.stamp)) {
      if (earlier.strong && access.strong) continue;
      conflict("data race: nothing orders", earlier, access);
    }
    // The other direction needs none: a proxy fence is part of an asynchronous completion.
    if (access.async && !earlier.async && !fences_.between(earlier.stamp, before)) {
      conflict("no proxy fence between", earlier, access);
    }
    // Whatever would race with the earlier access now races with this one.
    if (access.write && (earlier.strong || !access.strong)) earlier.bytes &= ~access.bytes;
  }
  if (access.write) std::erase_if(history, [](const Access& old) { return old.bytes == 0; });
}

}  // namespace model
