// One call of an aten operator on device tensors. It gets right values without making the host
// wait.
//
// For `c = a + b`, torch's real CUDA code runs first, dry: it checks the arguments, allocates `c`,
// and launches a kernel, which is dropped. The CPU's `add` is then queued on the current stream,
// over views of the same memory. `c` is returned at once, and filled when the stream gets there.
//
// Where the CUDA code reads the device, as `nonzero` does for its size, the dry run stops. The host
// then waits for the stream, as it does on a GPU, and runs the CPU kernel itself.
//
// In a weightless process, skipping.h says what takes the place of a large call's CPU kernel.
#pragma once

#include <ATen/core/Generator.h>

#include "device/streams.h"
#include "kernels/twin.h"

namespace vgpu {

class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments);

  Stack run(const c10::SafeKernelFunction& cudaKernel, c10::DispatchKeySet keys);

 private:
  void forkGenerator();
  bool canQueue(const Stack& results) const;
  Stream& stream() const;
  void noteAccesses(const Mark& end, const Stack& results) const;
  Stack hostArguments() const;
  std::function<void()> workFor(const Stack& results) const;
  std::function<void()> wholeWorkFor(const Stack& results) const;
  void queueTwin(const Stack& results) const;
  Stack runAfterWaiting() const;
  Stack runTwinNow() const;

  const c10::OperatorHandle& op_;
  const Stack arguments_;
  std::vector<c10::DeviceIndex> devices_;  // Nearly always one.
  std::optional<at::Generator> cpuGenerator_;
};

}  // namespace vgpu
