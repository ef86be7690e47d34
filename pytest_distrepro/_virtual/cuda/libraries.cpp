// NVIDIA's maths libraries, as far as a dry run meets them. The values come from CPU twins.
// These are the calls that must hand something back. The others are in stand_ins.h.
#include <dlfcn.h>

#include <atomic>
#include <cstring>

#include "device/memory.h"

namespace vgpu {
namespace {

// Zeroed, so that the real cuBLAS, in any call that is not here, finds it uninitialised.
alignas(64) char blasHandle[1 << 16];

constexpr size_t kHeuristicResultSize = 96;

std::atomic<void*> replacedAllocator{nullptr};

}  // namespace

void replaceTorchsAllocator(void* allocator) { replacedAllocator = allocator; }

extern "C" {

int cublasCreate_v2(void** handle) {
  *handle = blasHandle;
  return 0;
}

int cublasGetMathMode(void*, int* mode) { return *mode = 0; }

int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   void* result, int* found) {
  std::memset(result, 0, kHeuristicResultSize);
  *found = 1;
  return 0;
}

}  // extern "C"

}  // namespace vgpu

// This library is loaded first, so these take the place of torch's functions of the same names.
namespace at {

namespace cuda {

void* getCUDADeviceAllocator() {
  if (void* replaced = vgpu::replacedAllocator) return replaced;
  void* torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<void* (*)()>(dlsym(torch, "_ZN2at4cuda22getCUDADeviceAllocatorEv"))();
}

}  // namespace cuda

// cuDNN's operators have no CPU twins. Scripts often switch it on, and this keeps it off.
struct Context {
  bool userEnabledCuDNN() const;
};

bool Context::userEnabledCuDNN() const { return false; }

}  // namespace at
