// NVIDIA's maths libraries, as far as a dry run meets them. The values come from CPU twins.
#include <cstring>

#include "cuda/status.h"
#include "device/dry_run.h"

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

#define SETTING(name) \
  ENTRY_POINT(name) { return 0; }

// Work that the host code does not look at again.
#define DROPPED(name)                         \
  ENTRY_POINT(name) {                         \
    absorbOrRefuse("direct calls of " #name); \
    return 0;                                 \
  }

// The host code cannot go on without the library, so the operator waits for its stream instead.
#define ENDS_DRY_RUN(name)                      \
  ENTRY_POINT(name) {                           \
    DryRun::stopIfActive();                     \
    refuseDeviceCode("direct calls of " #name); \
  }

#define IN_EACH_TYPE(define, name) \
  define(cublasS##name) define(cublasD##name) define(cublasC##name) define(cublasZ##name)

SETTING(cublasDestroy_v2)
SETTING(cublasSetMathMode)
SETTING(cublasSetPointerMode_v2)
SETTING(cublasSetSmCountTarget)
SETTING(cublasSetStream_v2)
SETTING(cublasSetWorkspace_v2)

DROPPED(cublasLtMatmul)
DROPPED(cublasGemmEx)
DROPPED(cublasGemmStridedBatchedEx)
DROPPED(cublasSgemmEx)
DROPPED(cublasDotEx)
DROPPED(cublasSdot_v2)
DROPPED(cublasDdot_v2)
DROPPED(cublasCdotc_v2)
DROPPED(cublasCdotu_v2)
DROPPED(cublasZdotc_v2)
DROPPED(cublasZdotu_v2)
IN_EACH_TYPE(DROPPED, gemm_v2)
IN_EACH_TYPE(DROPPED, gemmBatched)
IN_EACH_TYPE(DROPPED, gemmStridedBatched)
IN_EACH_TYPE(DROPPED, gemv_v2)
IN_EACH_TYPE(DROPPED, trsm_v2)
IN_EACH_TYPE(DROPPED, trsmBatched)
IN_EACH_TYPE(DROPPED, getrfBatched)

IN_EACH_TYPE(ENDS_DRY_RUN, gelsBatched)
IN_EACH_TYPE(ENDS_DRY_RUN, geqrfBatched)
IN_EACH_TYPE(ENDS_DRY_RUN, getrsBatched)
ENDS_DRY_RUN(cudnnCreate)
ENDS_DRY_RUN(cufftCreate)
ENDS_DRY_RUN(cusolverDnCreate)
ENDS_DRY_RUN(cusparseCreate)

}  // namespace vgpu

// cuDNN's operators have no CPU twins. Scripts often switch it on, so torch's own getter is
// replaced, which keeps it off whatever they set.
namespace at {

struct Context {
  bool userEnabledCuDNN() const;
};

bool Context::userEnabledCuDNN() const { return false; }

}  // namespace at
