// The bytes that a tensor covers. Two columns of a matrix interleave, and share none.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace vgpu {

struct Repeat {
  size_t stride;  // In bytes.
  size_t count;

  auto operator<=>(const Repeat&) const = default;
};

// A run of bytes, repeated in ever longer strides.
struct Extent {
  Extent(const void* start, size_t run, std::vector<Repeat> dimensions = {});

  uintptr_t end() const;
  bool overlaps(const Extent& other) const;
  bool covers(const Extent& other) const;
  auto operator<=>(const Extent&) const = default;

  uintptr_t start;
  size_t run;
  std::vector<Repeat> repeats;
};

}  // namespace vgpu
