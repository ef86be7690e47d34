// The rest of NCCL that torch links to. The real library stays loaded, and must never be handed one
// of our communicators: it answers only ncclGetVersion and ncclGetErrorString.
#include "cuda/status.h"
#include "device/faults.h"
#include "nccl/log.h"

namespace vgpu {

extern "C" {

ncclResult_t ncclMemAlloc(void** address, size_t size) {
  return cudaMalloc(address, size) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclMemFree(void* address) {
  return cudaFree(address) ? ncclUnhandledCudaError : ncclSuccess;
}

// Registering a buffer only makes NCCL faster.
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** registration) {
  *registration = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

}  // extern "C"

#define NOT_IN_NCCL(name) \
  ENTRY_POINT(name) { return complain(ncclInvalidUsage, refusal(#name, "run it on real GPUs")); }

NOT_IN_NCCL(ncclCommGetUniqueId)
NOT_IN_NCCL(ncclCommGrow)
NOT_IN_NCCL(ncclCommMemStats)
NOT_IN_NCCL(ncclCommQueryProperties)
NOT_IN_NCCL(ncclCommResume)
NOT_IN_NCCL(ncclCommRevoke)
NOT_IN_NCCL(ncclCommSuspend)
NOT_IN_NCCL(ncclCommWindowDeregister)
NOT_IN_NCCL(ncclCommWindowRegister)
NOT_IN_NCCL(ncclDevCommCreate)
NOT_IN_NCCL(ncclDevCommDestroy)
NOT_IN_NCCL(ncclGetLsaMultimemDevicePointer)
NOT_IN_NCCL(ncclGetPeerDevicePointer)
NOT_IN_NCCL(ncclGroupSimulateEnd)
NOT_IN_NCCL(ncclPutSignal)
NOT_IN_NCCL(ncclSignal)
NOT_IN_NCCL(ncclWaitSignal)
NOT_IN_NCCL(ncclWinGetUserPtr)

}  // namespace vgpu
