#include "device/dry_run.h"

#include <stdexcept>

#include "device/faults.h"

namespace vgpu {
namespace {

thread_local DryRun* dryRun = nullptr;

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
  throw std::runtime_error(
      refusal(thing, "use torch's own operators on dense tensors, or run this part on the CPU"));
}

}  // namespace vgpu
