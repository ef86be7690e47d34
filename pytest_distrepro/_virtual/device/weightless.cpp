#include "device/weightless.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace vgpu {
namespace {

std::atomic<bool> weightless{false};

size_t pageSize() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

bool isZeros(const char* start, size_t size) {
  return size == 0 || (start[0] == 0 && std::memcmp(start, start + 1, size - 1) == 0);
}

// Reading an untouched page costs no memory, and writing zeros to it would.
void clearIfDirty(char* start, size_t size) {
  if (!isZeros(start, size)) std::memset(start, 0, size);
}

// A range of bytes: those before its first whole page, those in whole pages, and those after.
struct PageSplit {
  PageSplit(const void* start, size_t size)
      : head(std::min(size, -reinterpret_cast<uintptr_t>(start) % pageSize())),
        tail((size - head) % pageSize()),
        whole(size - head - tail) {}

  size_t head, tail, whole;
};

// Linux has a word for each page, whose two top bits say that it is in memory or in swap.
bool areUntouched(const char* pages, size_t size) {
  std::vector<uint64_t> words(size / pageSize());
  const size_t bytes = words.size() * sizeof(uint64_t);
  const off_t offset = reinterpret_cast<uintptr_t>(pages) / pageSize() * sizeof(uint64_t);
  const int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (map < 0) return false;
  const bool isRead = pread(map, words.data(), bytes, offset) == ssize_t(bytes);
  close(map);
  return isRead && std::ranges::none_of(words, [](uint64_t word) { return word >> 62; });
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
  const auto [head, tail, whole] = PageSplit(start, size);
  clearIfDirty(first, head);
  clearIfDirty(first + size - tail, tail);
  if (whole && madvise(first + head, whole, MADV_DONTNEED) != 0) clearIfDirty(first + head, whole);
}

bool isBlank(const void* start, size_t size) {
  const char* const first = static_cast<const char*>(start);
  const auto [head, tail, whole] = PageSplit(start, size);
  return isZeros(first, head) && isZeros(first + size - tail, tail) &&
         areUntouched(first + head, whole);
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
