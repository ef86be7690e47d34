// NVIDIA's maths libraries, as far as a dry run meets them. The values come from CPU twins.
// These are the calls that must hand something back. The others are in stand_ins.h.
#include <cstring>

namespace vgpu {
namespace {

// Zeroed, so that the real cuBLAS, in any call that is not here, finds it uninitialised.
alignas(64) char blasHandle[1 << 16];

constexpr size_t kHeuristicResultSize = 96;

}  // namespace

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

// cuDNN's operators have no CPU twins. Scripts often switch it on, so torch's own getter is
// replaced, which keeps it off whatever they set.
namespace at {

struct Context {
  bool userEnabledCuDNN() const;
};

bool Context::userEnabledCuDNN() const { return false; }

}  // namespace at
