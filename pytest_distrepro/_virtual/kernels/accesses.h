// The memory that an operator touches, for the race detector.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/values.h"
#include "races/detector.h"

namespace vgpu {

// An operator reads its arguments, and writes its results and what its schema says. Only the
// tensors that `counts` accepts are listed. `hasRun` says that the values of its indices can be
// read.
std::vector<Access> accessesOf(const c10::OperatorHandle& op, c10::ArrayRef<const IValue> arguments,
                               const Stack& results, c10::function_ref<bool(const Tensor&)> counts,
                               bool hasRun);

bool isOnDevice(const Tensor& tensor);
bool isPinned(const Tensor& tensor);

}  // namespace vgpu
