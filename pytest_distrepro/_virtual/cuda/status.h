// What the runtime's entry points return.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace vgpu {

// Returns the error, and keeps it for cudaGetLastError.
cudaError_t report(cudaError_t error);

// cudaErrorNotSupported, whose text becomes the refusal.
cudaError_t reportUnsupported(const std::string& thing, const std::string& wayRound);

// Starts the driver. An error if this process has no card that it can use.
cudaError_t driverStatus();

// What a sync or a launch returns: an error if a kernel has failed.
cudaError_t deviceStatus();

}  // namespace vgpu

#define REQUIRE_DRIVER() \
  if (const cudaError_t error = vgpu::driverStatus()) return error

// Defines an entry point that ignores its arguments, whatever CUDA's headers say that they are.
#define ENTRY_POINT(name)                   \
  extern "C" int entry_##name() asm(#name); \
  int entry_##name()
