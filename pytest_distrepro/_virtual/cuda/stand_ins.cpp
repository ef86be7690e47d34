#include "cuda/stand_ins.h"

#include "cuda/status.h"
#include "device/dry_run.h"

namespace vgpu {
namespace {

int refuse(const std::string& thing, const char* name, const char* wayRound) {
  DryRun::stopIfActive();
  return reportUnsupported(thing + " (" + name + ")", wayRound);
}

std::string directCallsOf(const char* name) { return std::string("direct calls of ") + name; }

}  // namespace

int refuseGraphCall(const char* name) { return refuse("CUDA graphs", name, "switch them off"); }

int refuseSharingCall(const char* name) {
  return refuse("sharing CUDA memory or events between processes", name,
                "send CPU tensors instead");
}

int refusePoolCall(const char* name) {
  return refuse("CUDA's memory pools", name,
                "take backend:cudaMallocAsync out of PYTORCH_ALLOC_CONF");
}

int refuseRuntimeCall(const char* name) {
  return refuse("this part of CUDA", name, "run it on a real GPU");
}

int ignoreSetting(const char*) { return 0; }

int dropWork(const char* name) {
  if (!DryRun::absorbs()) refuseDeviceCode(directCallsOf(name));
  return 0;
}

int endDryRun(const char* name) {
  DryRun::stopIfActive();
  refuseDeviceCode(directCallsOf(name));
  return 1;
}

}  // namespace vgpu
