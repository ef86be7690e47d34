// The runtime's calls that choose and describe a device. It has an A100's limits.
#include <climits>
#include <cstdio>
#include <cstring>

#include "cuda/status.h"
#include "device/cards.h"

namespace vgpu {
namespace {

constexpr int kLowestPriority = 0;
constexpr int kHighestPriority = -5;
constexpr int kKilohertz = 1'000'000;

cudaDeviceProp describe(int card) {
  cudaDeviceProp is{};
  std::strcpy(is.name, kCardName);
  is.uuid.bytes[3] = static_cast<char>(card);
  std::memcpy(is.uuid.bytes + 4, "virtual-gpus", 12);
  is.pciBusID = card;
  is.major = 8;
  is.totalGlobalMem = cardMemory();
  is.l2CacheSize = 40 << 20;
  is.memoryBusWidth = 5120;
  is.unifiedAddressing = is.concurrentKernels = is.streamPrioritiesSupported = 1;
  is.warpSize = 32;
  is.multiProcessorCount = 108;
  is.maxBlocksPerMultiProcessor = 32;
  is.maxThreadsPerMultiProcessor = 2048;
  is.maxThreadsPerBlock = is.maxThreadsDim[0] = is.maxThreadsDim[1] = 1024;
  is.maxThreadsDim[2] = 64;
  is.maxGridSize[0] = INT_MAX;
  is.maxGridSize[1] = is.maxGridSize[2] = 65535;
  is.regsPerBlock = is.regsPerMultiprocessor = 65536;
  is.sharedMemPerBlock = 48 << 10;
  is.sharedMemPerBlockOptin = 163 << 10;
  is.sharedMemPerMultiprocessor = 164 << 10;
  return is;
}

int attributeOf(const cudaDeviceProp& is, cudaDeviceAttr attribute) {
  // clang-format off
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return is.major;
    case cudaDevAttrPciBusId: return is.pciBusID;
    case cudaDevAttrClockRate: return kKilohertz;
    case cudaDevAttrMemoryClockRate: return kKilohertz;
    case cudaDevAttrL2CacheSize: return is.l2CacheSize;
    case cudaDevAttrUnifiedAddressing: return is.unifiedAddressing;
    case cudaDevAttrWarpSize: return is.warpSize;
    case cudaDevAttrMultiProcessorCount: return is.multiProcessorCount;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return is.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return is.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxThreadsPerBlock: return is.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return is.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return is.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return is.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return is.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return is.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return is.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return is.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return is.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return is.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return is.sharedMemPerMultiprocessor;
    default: return 0;  // The rest are features, which it lacks.
  }
  // clang-format on
}

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  REQUIRE_DRIVER();
  *count = static_cast<int>(visibleCards().size());
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  REQUIRE_DRIVER();
  *device = currentDevice();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  REQUIRE_DRIVER();
  if (!isDevice(device)) return report(cudaErrorInvalidDevice);
  currentDevice() = device;
  createContext(device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  REQUIRE_DRIVER();
  if (!isDevice(device)) return report(cudaErrorInvalidDevice);
  *properties = describe(visibleCards()[device]);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties{};
  if (const cudaError_t error = cudaGetDeviceProperties(&properties, device)) return error;
  *value = attributeOf(properties, attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  int bus = 0;
  if (const auto error = cudaDeviceGetAttribute(&bus, cudaDevAttrPciBusId, device)) return error;
  std::snprintf(id, size, "0000:%02x:00.0", bus);
  return cudaSuccess;
}

// So torch moves data between cards by plain copies, and launches no kernel that spans two.
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  if (lowest) *lowest = kLowestPriority;
  if (highest) *highest = kHighestPriority;
  return cudaSuccess;
}

cudaError_t cudaProfilerStart() { return cudaSuccess; }

cudaError_t cudaProfilerStop() { return cudaSuccess; }

}  // extern "C"
}  // namespace vgpu
