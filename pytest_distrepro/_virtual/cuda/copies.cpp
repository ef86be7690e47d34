// Copies and fills. What an address is decides how they behave, whatever kind the caller names.
#include <cstring>
#include <string>

#include "cuda/status.h"
#include "device/dry_run.h"
#include "device/memory.h"
#include "device/streams.h"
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
    std::memmove(to.start + row * to.pitch, from.start + row * from.pitch, width);
  }
}

cudaError_t enqueueCopy(Rows to, Rows from, size_t width, size_t height, cudaStream_t handle) {
  REQUIRE_DRIVER();
  if (width == 0 || height == 0) return cudaSuccess;
  const auto target = blockAt(to.start);
  if (!target || target->pinned) DryRun::stopIfActive();
  if (DryRun::absorbs()) return cudaSuccess;

  std::string staged;  // Pageable memory is read now, since its owner may reuse it at once.
  std::vector<Access> accesses;
  if (target) accesses.push_back({{to.start, width, {{to.pitch, height}}}, true});
  if (blockAt(from.start)) {
    accesses.push_back({{from.start, width, {{from.pitch, height}}}, false});
  } else {
    if (width * height > kLargestQueuedPageableCopy) stallUntil(markOf(streamOf(handle)));
    staged.resize(width * height);
    copyRows({staged.data(), width}, from, width, height);
  }
  auto copy = [=, staged = std::move(staged)] {
    copyRows(to, staged.empty() ? from : rowsAt(staged.data(), width), width, height);
    return true;
  };
  const Mark end = enqueue(streamOf(handle), {"a copy", std::move(copy)});
  noteUse(end, useOf(std::move(accesses)));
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
