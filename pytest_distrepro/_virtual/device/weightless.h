// A weightless process skips the work on large tensors, so that their memory is never touched and
// costs the host nothing. Everything else happens as usual: checks, allocations, streams, messages.
//
// What a skipped step would have written is cleared instead. The allocator hands out memory that
// has held integers, and those could otherwise be read as NaN. kernels/skipping.h has the rules
// for operators.
#pragma once

#include <cstddef>

namespace vgpu {

// It cannot be undone, and children inherit it.
void becomeWeightless();
bool isWeightless();

constexpr size_t kMostComputedFloats = 1 << 16;

// Quantized weights are stored as bytes, and so are FSDP's buffers for parameters of mixed types.
constexpr size_t kMostComputedBytes = 16 << 20;

enum class Element { kFloat, kByte, kOther };

// Whether work on so many elements is skipped when this thread issues it.
bool isSkipped(Element element, size_t count);

// These are numbered as in startup/distrepro_virtual/device.py.
enum class Skip { kLarge, kNothing, kEverything };

Skip& skipOnThisThread();
bool skipsEverything();

// Changes what this thread skips, for as long as it lives.
class Skipping {
 public:
  explicit Skipping(Skip skip);
  ~Skipping();
  Skipping(const Skipping&) = delete;

 private:
  Skip before_;
};

// Makes private memory read as zeros, and gives its whole pages back to the system.
void clearMemory(void* start, size_t size);

// Whether private memory is known to hold only zeros, because its whole pages were never touched.
bool isBlank(const void* start, size_t size);

// Copies exactly, but writes no page that already has the right content. So a copy of untouched
// memory into untouched memory leaves both untouched.
void copySparsely(void* to, const void* from, size_t size);

}  // namespace vgpu
