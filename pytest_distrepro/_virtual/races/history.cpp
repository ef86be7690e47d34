#include "races/history.h"

#include <algorithm>
#include <bit>

namespace vgpu {

void History::add(const Access& access, Entry entry) {
  lastPosition_ = std::max(lastPosition_, entry.position);
  const int width = std::bit_width(access.bytes.end() - access.bytes.start);
  byWidth_[width].erase(access);  // The key is replaced too, as it holds the picked bytes.
  byWidth_[width].emplace(access, std::move(entry));
}

void History::sift(const Extent& bytes, const std::function<bool(const Access&, Entry&)>& keep) {
  const uintptr_t end = bytes.end();
  for (auto& [width, entries] : byWidth_) {
    const uintptr_t earliest = bytes.start - std::min(bytes.start, uintptr_t{1} << width);
    auto next = entries.lower_bound(reading(reinterpret_cast<void*>(earliest), 0));
    while (next != entries.end() && next->first.bytes.start < end) {
      const bool stays = next->first.bytes.end() <= bytes.start || keep(next->first, next->second);
      next = stays ? std::next(next) : entries.erase(next);
    }
  }
}

}  // namespace vgpu
