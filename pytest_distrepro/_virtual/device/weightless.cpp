#include "device/weightless.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <utility>

namespace vgpu {
namespace {

std::atomic<bool> weightless{false};

size_t pageSize() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

// Reading an untouched page costs no memory, and writing zeros to it would.
void clearIfDirty(char* start, size_t size) {
  const bool isClear = size == 0 || (start[0] == 0 && std::memcmp(start, start + 1, size - 1) == 0);
  if (!isClear) std::memset(start, 0, size);
}

}  // namespace

void becomeWeightless() {
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);  // Or one written byte could take a page of 2 MiB.
  weightless = true;
}

bool isWeightless() { return weightless; }

bool isSkipped(Element element, size_t count) {
  if (!weightless) return false;
  if (skipOnThisThread() != Skip::kLarge) return skipOnThisThread() == Skip::kEverything;
  if (element == Element::kFloat) return count > kMostComputedFloats;
  return element == Element::kByte && count > kMostComputedBytes;
}

Skip& skipOnThisThread() {
  thread_local Skip skip = Skip::kLarge;
  return skip;
}

bool skipsEverything() { return weightless && skipOnThisThread() == Skip::kEverything; }

Skipping::Skipping(Skip skip) : before_(std::exchange(skipOnThisThread(), skip)) {}

Skipping::~Skipping() { skipOnThisThread() = before_; }

void clearMemory(void* start, size_t size) {
  char* const first = static_cast<char*>(start);
  const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(first) % pageSize());
  const size_t tail = (size - head) % pageSize();
  clearIfDirty(first, head);
  clearIfDirty(first + size - tail, tail);
  const size_t whole = size - head - tail;
  if (whole && madvise(first + head, whole, MADV_DONTNEED) != 0) clearIfDirty(first + head, whole);
}

void copySparsely(void* to, const void* from, size_t size) {
  for (size_t done = 0; done < size; done += pageSize()) {
    const size_t length = std::min(pageSize(), size - done);
    char* const target = static_cast<char*>(to) + done;
    const char* const source = static_cast<const char*>(from) + done;
    if (std::memcmp(target, source, length) != 0) std::memmove(target, source, length);
  }
}

}  // namespace vgpu
