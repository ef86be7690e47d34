// Copies and fills. What an address is decides how they behave, whatever kind the caller names.
#include <cstring>
#include <string>

#include "cuda/status.h"
#include "device/dry_run.h"
#include "device/memory.h"
#include "device/streams.h"
#include "device/weightless.h"
#include "races/detector.h"

namespace vgpu {
namespace {

// CUDA's guide says that a copy to the card of up to this size never blocks the host. A larger one
// from pageable memory goes through a staging buffer, for which the driver may wait for the stream.
constexpr size_t kLargestQueuedPageableCopy = 64 << 10;

struct Rows {
  char* start;
  size_t pitch;
};

Rows rowsAt(const void* start, size_t pitch) {
  return {static_cast<char*>(const_cast<void*>(start)), pitch};
}

void copyRows(Rows to, Rows from, size_t width, size_t height) {
  for (size_t row = 0; row < height; row++) {
    char* const target = to.start + row * to.pitch;
    const char* const source = from.start + row * from.pitch;
    if (isWeightless()) {
      copySparsely(target, source, width);
    } else {
      std::memmove(target, source, width);
    }
  }
}

bool canRace(const std::optional<Block>& block) { return block && block->kind != Block::kScratch; }

cudaError_t enqueueCopy(Rows to, Rows from, size_t width, size_t height, cudaStream_t handle) {
  REQUIRE_DRIVER();
  if (width == 0 || height == 0) return cudaSuccess;
  const auto target = blockAt(to.start);
  const auto source = blockAt(from.start);
  if (!target || target->kind == Block::kPinned) DryRun::stopIfActive();
  if (DryRun::absorbs()) return cudaSuccess;

  std::vector<Access> accesses;
  if (canRace(target)) accesses.push_back({{to.start, width, {{to.pitch, height}}}, true});
  if (canRace(source)) accesses.push_back({{from.start, width, {{from.pitch, height}}}, false});

  // Pageable memory must be read before this returns, since its owner may reuse it at once.
  const bool stalls = !source && width * height > kLargestQueuedPageableCopy;
  std::string staged;
  if (!source && !stalls) {
    staged.resize(width * height);
    copyRows({staged.data(), width}, from, width, height);
  }
  auto copy = [=, staged = std::move(staged), skipped = skipsEverything()] {
    if (skipped) {
      for (size_t row = 0; row < height; row++) clearMemory(to.start + row * to.pitch, width);
    } else {
      copyRows(to, staged.empty() ? from : rowsAt(staged.data(), width), width, height);
    }
    return true;
  };
  enqueue(streamOf(handle), {"a copy", std::move(copy)});
  const Mark end = markOf(streamOf(handle));
  noteUse(end, useOf(std::move(accesses)));
  if (stalls) stallUntil(end);
  return target ? cudaSuccess : cudaStreamSynchronize(handle);
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpy2DAsync(void* to, size_t toPitch, const void* from, size_t fromPitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t stream) {
  return enqueueCopy(rowsAt(to, toPitch), rowsAt(from, fromPitch), width, height, stream);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return enqueueCopy(rowsAt(to, size), rowsAt(from, size), size, 1, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  if (const cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr)) return error;
  return kind == cudaMemcpyDeviceToDevice ? cudaSuccess : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  REQUIRE_DRIVER();
  if (size == 0 || DryRun::absorbs()) return cudaSuccess;
  auto fill = [=] {
    std::memset(address, value, size);
    return true;
  };
  noteUse(enqueue(streamOf(stream), {"a memset", fill}), useOf({writing(address, size)}));
  return cudaSuccess;
}

cudaError_t cudaMemset(void* address, int value, size_t size) {
  return cudaMemsetAsync(address, value, size, nullptr);
}

}  // extern "C"
}  // namespace vgpu
