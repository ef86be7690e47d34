// The driver calls that torch makes.
//
// This library has the driver's name and is loaded first, so a real driver never is. It has no
// cuGetProcAddress on purpose: without it, NVIDIA's own runtime and libraries refuse to start.
#include <cuda.h>
#include <dlfcn.h>

#include "cuda/status.h"
#include "device/cards.h"
#include "device/dry_run.h"

namespace vgpu {
namespace {

char opaque;  // Stands for a context, a module or a function.

CUresult missingDriverCall() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

extern "C" {

// The driver numbers the errors that we return as the runtime does.
CUresult cuInit(unsigned) { return static_cast<CUresult>(driverStatus()); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(missingDriverCall);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NOT_SUPPORTED
              ? "Virtual GPUs do not support this call of the CUDA driver: run it on a real GPU."
              : cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

// NVRTC crashes if this is missing.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceGetCount(int* count) { return static_cast<CUresult>(cudaGetDeviceCount(count)); }

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const auto same = static_cast<cudaDeviceAttr>(attribute);
  return static_cast<CUresult>(cudaDeviceGetAttribute(value, same, device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = !isForkedChild() && hasContext(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&opaque);
  return CUDA_SUCCESS;
}

// Some of torch's own operators compile their kernels at run time, and load them like this.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  if (!DryRun::active()) return CUDA_ERROR_NOT_SUPPORTED;
  *module = reinterpret_cast<CUmodule>(&opaque);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = reinterpret_cast<CUfunction>(&opaque);
  return CUDA_SUCCESS;
}

}  // extern "C"

ENTRY_POINT(cuLaunchKernel) { return DryRun::absorbs() ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace vgpu
