// An operator's CPU kernel, standing in for its CUDA one.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <stdexcept>
#include <string_view>

#include "device/weightless.h"
#include "kernels/values.h"

namespace vgpu {

// While it lives, this thread's operators just compute. It leaves out whatever is switched on:
// autograd, autocast, modes, the profiler, and a weightless process's skipping.
class PlainDispatch {
  c10::InferenceMode inference_;
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard unprofiled_;
  Skipping computing_{Skip::kNothing};
};

bool nameHas(const c10::OperatorHandle& op, std::initializer_list<std::string_view> parts);
bool isWritten(const c10::Argument& argument);
bool isView(const c10::OperatorHandle& op);

// Returns the index of the argument that an in-place or `out` operator gives back as this result.
std::optional<size_t> argumentReturnedAs(const c10::FunctionSchema& schema, size_t result);

// The CPU kernel cannot do what the CUDA kernel would. It is no fault of the program's.
struct NoTwin : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Runs the CPU kernel on CPU tensors. Where that lacks a type which CUDA's takes, it runs on wider
// copies. Its results then stay wide, unless `narrows` asks for the arguments' type.
Stack runTwin(const c10::OperatorHandle& op, const Stack& arguments, bool narrows = false);

// Copies a twin's results into views of the tensors that the CUDA host code allocated for them.
void storeResults(const c10::OperatorHandle& op, const Stack& results, const Stack& targets);

}  // namespace vgpu
