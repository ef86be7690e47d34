// The rest of the runtime that torch links to. Each call fails with a sentence that names it.
#include "cuda/status.h"
#include "device/dry_run.h"

namespace vgpu {

#define UNSUPPORTED(name, thing, wayRound)                    \
  ENTRY_POINT(name) {                                         \
    DryRun::stopIfActive();                                   \
    return reportUnsupported(thing " (" #name ")", wayRound); \
  }

#define GRAPHS(name) UNSUPPORTED(name, "CUDA graphs", "switch them off")
#define SHARING(name) \
  UNSUPPORTED(name, "sharing CUDA memory or events between processes", "send CPU tensors instead")
#define POOLS(name) \
  UNSUPPORTED(name, "CUDA's memory pools", "take backend:cudaMallocAsync out of PYTORCH_ALLOC_CONF")
#define OTHER(name) UNSUPPORTED(name, "this part of CUDA", "run it on a real GPU")

GRAPHS(cudaDeviceGetGraphMemAttribute)
GRAPHS(cudaDeviceSetGraphMemAttribute)
GRAPHS(cudaGraphAddNode)
GRAPHS(cudaGraphConditionalHandleCreate)
GRAPHS(cudaGraphDestroy)
GRAPHS(cudaGraphExecDestroy)
GRAPHS(cudaGraphGetNodes)
GRAPHS(cudaGraphInstantiateWithFlags)
GRAPHS(cudaGraphLaunch)
GRAPHS(cudaGraphNodeGetDependencies)
GRAPHS(cudaGraphRetainUserObject)
GRAPHS(cudaStreamBeginCapture)
GRAPHS(cudaStreamBeginCaptureToGraph)
GRAPHS(cudaStreamEndCapture)
GRAPHS(cudaStreamUpdateCaptureDependencies)
GRAPHS(cudaUserObjectCreate)
GRAPHS(cudaUserObjectRelease)

SHARING(cudaIpcCloseMemHandle)
SHARING(cudaIpcGetEventHandle)
SHARING(cudaIpcGetMemHandle)
SHARING(cudaIpcOpenEventHandle)
SHARING(cudaIpcOpenMemHandle)

POOLS(cudaDeviceGetDefaultMemPool)
POOLS(cudaFreeAsync)
POOLS(cudaMallocAsync)
POOLS(cudaMemPoolGetAttribute)
POOLS(cudaMemPoolSetAccess)
POOLS(cudaMemPoolSetAttribute)
POOLS(cudaMemPoolTrimTo)

OTHER(cudaDeviceEnablePeerAccess)
OTHER(cudaGetSymbolAddress)
OTHER(cudaKernelSetAttributeForDevice)
OTHER(cudaLibraryGetKernel)
OTHER(cudaLibraryLoadData)
OTHER(cudaLibraryUnload)
OTHER(cudaMallocManaged)
OTHER(cudaMemcpyToSymbol)
OTHER(cudaStreamAddCallback)

}  // namespace vgpu
