// A dry run executes an operator's real CUDA host code, to check its arguments and allocate its
// results, and drops whatever that code launches. See kernels/call.h for what comes next.
#pragma once

#include <string>

namespace vgpu {

// In force on this thread while it lives.
class DryRun {
 public:
  DryRun();
  ~DryRun();
  DryRun(const DryRun&) = delete;

  static bool active();

  // Called in place of device work. True in a dry run, where the caller must drop that work.
  static bool absorbs();

  // Called where host code would read the device or wait for it. Ends a dry run by throwing.
  static void stopIfActive();

  bool launched = false;
  bool stopped = false;
};

// For device work that only a CPU twin can stand in for. Throws outside a dry run, because callers
// often ignore a launch's status, and would go on with garbage.
void absorbOrRefuse(const char* thing);
[[noreturn]] void refuseDeviceCode(const std::string& thing);

}  // namespace vgpu
