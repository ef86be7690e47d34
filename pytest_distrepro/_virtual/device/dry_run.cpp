#include "device/dry_run.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <cstring>
#include <span>
#include <stdexcept>

#include "device/faults.h"

namespace vgpu {
namespace {

thread_local DryRun* dryRun = nullptr;

// Whether the nearest caller that belongs to Python came by libffi, as ctypes and cffi do.
bool isCalledThroughFfi() {
  void* frames[64];
  for (void* frame : std::span(frames, backtrace(frames, std::size(frames)))) {
    Dl_info place{};
    if (!dladdr(frame, &place)) continue;
    if (place.dli_sname && std::strstr(place.dli_sname, "_PyEval_")) return false;
    if (std::strstr(place.dli_fname, "/libffi") || std::strstr(place.dli_fname, "_ctypes"))
      return true;
  }
  return false;
}

}  // namespace

DryRun::DryRun() { dryRun = this; }

DryRun::~DryRun() { dryRun = nullptr; }

bool DryRun::active() { return dryRun != nullptr; }

bool DryRun::absorbs() {
  if (dryRun) dryRun->launched = true;
  return active();
}

void DryRun::stopIfActive() {
  if (!dryRun) return;
  dryRun->stopped = true;
  throw std::runtime_error("the dry run needs values");
}

void refuseDeviceCode(const std::string& thing) {
  const std::string reason =
      refusal(thing, "use torch's own operators on dense tensors, or run this part on the CPU");
  if (!isCalledThroughFfi()) throw std::runtime_error(reason);
  failDevice(reason);
}

}  // namespace vgpu
