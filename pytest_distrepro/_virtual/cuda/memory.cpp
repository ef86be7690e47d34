// Allocation, by the runtime and by the driver's calls that `expandable_segments` uses.
#include "device/memory.h"

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>

#include "cuda/status.h"
#include "device/cards.h"
#include "device/streams.h"

namespace vgpu {
namespace {

constexpr size_t kGranularity = 2 << 20;

// Pages cost nothing until they are touched.
char* mapPages(void* at, size_t size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* start = mmap(at, size, protection, flags, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

cudaError_t allocate(void** address, size_t size, Block::Kind kind) {
  REQUIRE_DRIVER();
  *address = nullptr;
  if (size == 0) return cudaSuccess;
  char* start = mapPages(nullptr, size, PROT_READ | PROT_WRITE);
  if (!start) return report(cudaErrorMemoryAllocation);
  if (!addBlock({start, size, currentDevice(), kind})) {
    munmap(start, size);
    return report(cudaErrorMemoryAllocation);
  }
  // Data loaders would otherwise keep copies of it.
  if (kind == Block::kCard) madvise(start, size, MADV_DONTFORK);
  *address = start;
  return cudaSuccess;
}

// What cuMemCreate hands out. Its pages only come to be when it is mapped.
struct Physical {
  int device;
};

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  return allocate(address, size, Block::kCard);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return allocate(address, size, Block::kPinned);
}

cudaError_t cudaMallocHost(void** address, size_t size) {
  return allocate(address, size, Block::kPinned);
}

cudaError_t cudaFree(void* address) {
  REQUIRE_DRIVER();
  if (!address) return cudaSetDevice(currentDevice());  // The idiom that creates a context.
  const auto block = blockAt(address);
  if (!block || block->start != address) return report(cudaErrorInvalidValue);
  synchronizeDevice(block->device);
  removeBlock(address);
  munmap(address, block->size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  REQUIRE_DRIVER();
  if (blockAt(address)) return report(cudaErrorHostMemoryAlreadyRegistered);
  addBlock({static_cast<char*>(address), size, currentDevice(), Block::kPinned});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  REQUIRE_DRIVER();
  const auto block = removeBlock(address);
  if (!block) return report(cudaErrorHostMemoryNotRegistered);
  synchronizeDevice(block->device);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  REQUIRE_DRIVER();
  *attributes = {};
  if (const auto block = blockAt(address)) {
    const bool pinned = block->kind == Block::kPinned;
    attributes->type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = block->device;
    attributes->devicePointer = const_cast<void*>(address);
    if (pinned) attributes->hostPointer = attributes->devicePointer;
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  REQUIRE_DRIVER();
  *total = cardMemory();
  *free = bytesFree(currentDevice());
  return cudaSuccess;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  *address = reinterpret_cast<CUdeviceptr>(mapPages(nullptr, size, PROT_NONE));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  munmap(reinterpret_cast<void*>(address), size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
  const int device = properties->location.id;
  if (!isDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  if (size > bytesFree(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Physical{device});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete reinterpret_cast<Physical*>(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  char* start = mapPages(reinterpret_cast<void*>(address), size, PROT_READ | PROT_WRITE);
  const int device = reinterpret_cast<Physical*>(handle)->device;
  if (!start || !addBlock({start, size, device, Block::kCard})) return CUDA_ERROR_OUT_OF_MEMORY;
  madvise(start, size, MADV_DONTFORK);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  char* const start = reinterpret_cast<char*>(address);
  for (char* next = start; next < start + size;) {
    const auto block = removeBlock(next);
    if (!block) return CUDA_ERROR_INVALID_VALUE;
    next += block->size;
  }
  mapPages(start, size, PROT_NONE);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace vgpu
