// NVML, through which torch counts cards without starting the driver. Nothing here keeps any state.
#include <cstdint>
#include <cstdio>

#include "cuda/status.h"
#include "device/cards.h"

namespace vgpu {
namespace {

enum NvmlStatus { kNvmlSuccess = 0, kNvmlInvalidArgument = 2, kNvmlNotSupported = 3 };

using CardHandle = uintptr_t;  // The card's number plus one.

}  // namespace

extern "C" {

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installedCards();
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned card, CardHandle* handle) {
  if (card >= static_cast<unsigned>(installedCards())) return kNvmlInvalidArgument;
  *handle = card + 1;
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, CardHandle* handle) {
  unsigned card = 0;
  if (std::sscanf(id, "%*x:%x", &card) != 1) return kNvmlInvalidArgument;
  return nvmlDeviceGetHandleByIndex_v2(card, handle);
}

int nvmlDeviceGetUUID(CardHandle handle, char* uuid, unsigned size) {
  std::snprintf(uuid, size, "%s", uuidOf(static_cast<int>(handle) - 1).c_str());
  return kNvmlSuccess;
}

int nvmlDeviceGetName(CardHandle, char* name, unsigned size) {
  std::snprintf(name, size, "%s", kCardName);
  return kNvmlSuccess;
}

// torch asks while it words an out-of-memory error.
int nvmlDeviceGetComputeRunningProcesses(CardHandle, unsigned* count, void*) {
  *count = 0;
  return kNvmlSuccess;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

const char* nvmlErrorString(int) { return "Virtual GPUs do not support this call of NVML."; }

}  // extern "C"

// clang-format off
ENTRY_POINT(nvmlInit) { return kNvmlSuccess; }
ENTRY_POINT(nvmlInit_v2) { return kNvmlSuccess; }
ENTRY_POINT(nvmlInitWithFlags) { return kNvmlSuccess; }
ENTRY_POINT(nvmlShutdown) { return kNvmlSuccess; }
ENTRY_POINT(nvmlDeviceGetGpuFabricInfoV) { return kNvmlNotSupported; }
ENTRY_POINT(nvmlDeviceGetNvLinkRemoteDeviceType) { return kNvmlNotSupported; }
ENTRY_POINT(nvmlDeviceGetNvLinkRemotePciInfo_v2) { return kNvmlNotSupported; }
// clang-format on

}  // namespace vgpu
