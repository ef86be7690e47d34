// Kernel launches. No device code ever runs: a dry run drops a launch, and any other is refused.
#include <cxxabi.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>

#include "cuda/status.h"
#include "device/dry_run.h"
#include "device/faults.h"
#include "device/progress.h"
#include "device/streams.h"

namespace vgpu {
namespace {

struct KernelNames {
  std::mutex lock;
  std::unordered_map<const void*, const char*> mangled;
};

// What <<<...>>> passes on to the launch.
thread_local struct {
  dim3 grid, block;
  size_t sharedMemory;
  void* stream;
} configuration;

std::string nameOf(const void* kernel) {
  auto& names = immortal<KernelNames>();
  std::lock_guard held(names.lock);
  const char* mangled = names.mangled[kernel];
  if (!mangled) return "without a name";
  char* demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  const std::string name = demangled ? demangled : mangled;
  std::free(demangled);
  return name.substr(0, name.find('<'));
}

// torch.cuda._sleep, with which tests hold up a stream. A cycle is a nanosecond.
void enqueueSleep(Stream& stream, int64_t cycles) {
  auto over = std::make_shared<std::atomic<bool>>(false);
  auto sleep = [over, cycles] {
    std::this_thread::sleep_for(std::chrono::nanoseconds(cycles));
    *over = true;
    announce();
  };
  enqueue(stream, {"a sleep", [over, sleep, begun = false]() mutable {
                     if (!std::exchange(begun, true)) startThread("virtual_sleep", sleep);
                     return over->load();
                   }});
}

cudaError_t launchKernel(const void* kernel, void** arguments, cudaStream_t stream) {
  if (DryRun::absorbs()) return cudaSuccess;
  const std::string name = nameOf(kernel);
  if (name.starts_with("at::cuda::") && name.ends_with("::spin_kernel(long)")) {
    enqueueSleep(streamOf(stream), *static_cast<int64_t*>(arguments[0]));
    if (launchesBlock()) stallUntil(markOf(streamOf(stream)));
    return cudaSuccess;
  }
  refuseDeviceCode("the CUDA kernel " + name);
  return cudaSuccess;  // Some libraries exit at an error, which would hide the reason.
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  auto& names = immortal<KernelNames>();
  std::lock_guard held(names.lock);
  names.mangled[kernel] = name;
}

void __cudaRegisterFatBinaryEnd() {}

void __cudaUnregisterFatBinary() {}

void __cudaRegisterVar() {}

void __cudaRegisterManagedVar() {}

char __cudaInitModule() { return 1; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t sharedMemory, void* stream) {
  configuration = {grid, block, sharedMemory, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* sharedMemory,
                                       void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *sharedMemory = configuration.sharedMemory;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return launchKernel(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return launchKernel(kernel, arguments, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                                        cudaStream_t stream) {
  return launchKernel(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return launchKernel(kernel, arguments, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 80;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t memory,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, memory);
}

}  // extern "C"
}  // namespace vgpu
