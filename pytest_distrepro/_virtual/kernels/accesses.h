// The memory that an operator touches, for the race detector.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/values.h"
#include "races/detector.h"

namespace vgpu {

// It reads its arguments, and writes its results and what its schema says. A tensor counts whole,
// even where indices pick a part of it.
std::vector<Access> accessesOf(const c10::OperatorHandle& op, c10::ArrayRef<const IValue> arguments,
                               const Stack& results, c10::function_ref<bool(const Tensor&)> counts);

bool isOnDevice(const Tensor& tensor);
bool isPinned(const Tensor& tensor);

}  // namespace vgpu
