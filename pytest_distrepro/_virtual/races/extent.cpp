#include "races/extent.h"

#include <algorithm>

namespace vgpu {
namespace {

// A part of an extent, which borrows its repeats.
struct Piece {
  uintptr_t start;
  size_t run;
  std::span<const Repeat> repeats;

  size_t longestStride() const { return repeats.empty() ? 0 : repeats.back().stride; }

  uintptr_t end() const {
    uintptr_t last = start;
    for (const Repeat& repeat : repeats) last += (repeat.count - 1) * repeat.stride;
    return last + run;
  }
};

bool shareBytes(const Piece& one, const Piece& other) {
  if (one.start >= other.end() || other.start >= one.end()) return false;
  if (one.longestStride() < other.longestStride()) return shareBytes(other, one);
  if (one.repeats.empty()) return true;

  // Only the rows that lie within the other's bounds are tried.
  const auto [stride, count] = one.repeats.back();
  Piece row{one.start, one.run, one.repeats.first(one.repeats.size() - 1)};
  size_t index = row.end() > other.start ? 0 : (other.start - row.end()) / stride;
  for (; index < count; index++) {
    row.start = one.start + index * stride;
    if (row.start >= other.end()) break;
    if (shareBytes(row, other)) return true;
  }
  return false;
}

}  // namespace

Extent::Extent(const void* address, size_t size, std::vector<Repeat> dimensions)
    : start(reinterpret_cast<uintptr_t>(address)), run(size) {
  std::ranges::sort(dimensions);
  for (const Repeat& dimension : dimensions) {
    if (dimension.stride <= run) {
      run += (dimension.count - 1) * dimension.stride;
    } else if (dimension.count > 1) {
      repeats.push_back(dimension);
    }
  }
}

uintptr_t Extent::end() const { return Piece{start, run, repeats}.end(); }

bool Extent::covers(const Extent& other) const {
  return *this == other || (repeats.empty() && start <= other.start && other.end() <= end());
}

bool Extent::overlaps(const Extent& other) const {
  return shareBytes({start, run, repeats}, {other.start, other.run, other.repeats});
}

}  // namespace vgpu
