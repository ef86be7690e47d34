// NCCL's memory calls, and the refusal of the calls that no file here implements.
#include "cuda/stand_ins.h"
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

int refuseNcclCall(const char* name) {
  return complain(ncclInvalidUsage, refusal(name, "run it on real GPUs"));
}

}  // namespace vgpu
