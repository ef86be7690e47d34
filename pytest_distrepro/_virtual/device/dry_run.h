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

// For device work outside a dry run, which no CPU twin stands in for. It throws, because callers
// often ignore a launch's status, and would go on with garbage. Under ctypes no exception can pass,
// so there it makes the device fail and returns, and the program's next operator raises.
void refuseDeviceCode(const std::string& thing);

}  // namespace vgpu
