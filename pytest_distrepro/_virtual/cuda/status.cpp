#include "cuda/status.h"

#include <dlfcn.h>

#include <utility>

#include "device/cards.h"
#include "device/faults.h"

namespace vgpu {
namespace {

thread_local cudaError_t lastError = cudaSuccess;
thread_local std::string lastRefusal;

// NVIDIA's runtime is loaded too, and needs no driver for this.
const char* standardText(cudaError_t error) {
  static const std::string name = "libcudart.so." + std::to_string(CUDART_VERSION / 1000);
  static void* const runtime = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!runtime) return "an error on a virtual GPU";
  const auto text = dlsym(runtime, "cudaGetErrorString");
  return reinterpret_cast<decltype(&cudaGetErrorString)>(text)(error);
}

}  // namespace

cudaError_t report(cudaError_t error) { return lastError = error; }

cudaError_t reportUnsupported(const std::string& thing, const std::string& wayRound) {
  lastRefusal = refusal(thing, wayRound);
  return report(cudaErrorNotSupported);
}

cudaError_t driverStatus() {
  if (!startDriver()) return report(cudaErrorInitializationError);
  if (visibleCards().empty()) return report(cudaErrorNoDevice);
  return cudaSuccess;
}

cudaError_t deviceStatus() {
  return deviceFailure() ? report(cudaErrorLaunchFailure) : cudaSuccess;
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(lastError, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return lastError; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorLaunchFailure && deviceFailure()) return deviceFailure();
  if (error == cudaErrorNotSupported && !lastRefusal.empty()) return lastRefusal.c_str();
  return standardText(error);
}

}  // extern "C"
}  // namespace vgpu
