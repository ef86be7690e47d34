#include "kernels/allocators.h"

#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <utility>

#include "device/memory.h"
#include "device/progress.h"
#include "device/streams.h"
#include "device/weightless.h"
#include "kernels/python.h"

namespace vgpu {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

// Each allocation starts with a header, which holds its size. The header's length keeps the data as
// aligned as CUDA's allocations are.
constexpr size_t kHeader = 256;
constexpr size_t kSmallestMapping = 128 << 10;

struct Header {
  size_t size;
  bool mapped;
};

char* allocateLazily(size_t size) {
  const Header header{kHeader + size, size >= kSmallestMapping && isWeightless()};
  void* start = nullptr;
  if (header.mapped) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    start = mmap(nullptr, header.size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) start = nullptr;
  } else if (posix_memalign(&start, kHeader, header.size) != 0) {
    start = nullptr;
  }
  TORCH_CHECK(start, "The host has no memory for a tensor of ", size, " bytes.");
  *static_cast<Header*>(start) = header;
  return static_cast<char*>(start) + kHeader;
}

void release(void* data) {
  if (!data) return;
  auto* header = reinterpret_cast<Header*>(static_cast<char*>(data) - kHeader);
  if (header->mapped) {
    munmap(header, header->size);
  } else {
    std::free(header);
  }
}

struct LazyHostAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = size ? allocateLazily(size) : nullptr;
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    copySparsely(to, from, size);
  }
};

thread_local bool allocatesScratch = false;

struct Scratch {
  char* data;
  Stream& stream;
};

// Kernels that use the memory may still be queued, so it is freed by a step behind them.
void freeScratch(void* context) {
  const std::unique_ptr<Scratch> scratch(static_cast<Scratch*>(context));
  enqueue(scratch->stream, {"freeing a temporary", [data = scratch->data] {
                              removeBlock(data);
                              release(data);
                              return true;
                            }});
}

c10::DataPtr allocateScratch(size_t size) {
  const c10::DeviceIndex device = c10::cuda::current_device();
  Stream& stream = streamOf(c10::cuda::getCurrentCUDAStream(device).stream(), device);
  char* data = allocateLazily(size);
  addBlock({data, size, device, Block::kScratch});
  return {data, new Scratch{data, stream}, freeScratch, c10::Device(c10::kCUDA, device)};
}

// It is kept here so that it survives the program's own resets, and so that it can be read while a
// thread that waits for the device holds the allocator's lock.
std::atomic<int64_t> peakBytes{0};

void notePeak(c10::DeviceIndex device) {
  if (caching::name() != "native") return;
  const int64_t peak = caching::getDeviceStats(device).allocated_bytes[0].peak;
  for (int64_t known = peakBytes; known < peak && !peakBytes.compare_exchange_weak(known, peak);) {
  }
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (allocatesScratch && size) return allocateScratch(size);
    c10::DataPtr data = caching::get()->allocate(size);
    if (size) notePeak(data.device().index());
    return data;
  }

  c10::DeleterFnPtr raw_deleter() const override { return caching::get()->raw_deleter(); }

  void copy_data(void* to, const void* from, size_t size) const override {
    caching::get()->copy_data(to, from, size);
  }
};

}  // namespace

void followDeviceAllocations() { replaceTorchsAllocator(&immortal<DeviceAllocator>()); }

bool isScratch(const c10::Storage& storage) {
  return storage.data_ptr().get_deleter() == freeScratch;
}

void allocateHostTensorsLazily() {
  c10::SetCPUAllocator(&immortal<LazyHostAllocator>(), /*priority=*/1);
}

// Both of these return the earlier setting of this thread.
EXPORTED bool allocateScratchOnThisThread(bool on) { return std::exchange(allocatesScratch, on); }

EXPORTED Skip skipOnThisThreadFromNow(Skip skip) { return std::exchange(skipOnThisThread(), skip); }

// The most bytes that this process has had allocated on one card.
EXPORTED int64_t peakAllocatedBytes() { return peakBytes; }

EXPORTED void forgetPeak() {
  peakBytes = 0;
  for (int device = 0; device < std::ssize(visibleCards()); device++) {
    if (!hasContext(device) || !caching::get()->initialized()) continue;
    caching::resetPeakStats(device);
    notePeak(device);
  }
}

}  // namespace vgpu
