// An operator's CPU kernel, standing in for its CUDA one.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/values.h"

namespace vgpu {

// Leaves out whatever the calling thread has switched on: autograd, autocast, modes, the profiler.
class PlainDispatch {
  c10::InferenceMode inference_;
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard unprofiled_;
};

bool isWritten(const c10::Argument& argument);
bool isView(const c10::OperatorHandle& op);

// Takes and returns CPU tensors.
Stack runTwin(const c10::OperatorHandle& op, const Stack& arguments);

// Copies a twin's results into views of the tensors that the CUDA host code allocated for them.
void storeResults(const c10::OperatorHandle& op, const Stack& results, const Stack& targets);

}  // namespace vgpu
