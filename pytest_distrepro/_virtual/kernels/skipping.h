// What becomes of an operator in a weightless process, if it has a large tensor.
//
// - Most are skipped. Their large results are cleared. Their small floating-point results get a
//   fixed pattern of numbers between 0 and 1, so that a logarithm or a quotient of them is finite.
// - An operator over lists of tensors, such as `_foreach_add_`, is still computed at the positions
//   where all tensors are small.
// - An operator that makes integers or masks is computed, because the program may index or branch
//   with them. Its large inputs read as zeros, and take no memory. If it ranks them, as `topk`
//   does, they read as the pattern, or a router would send every token to the same experts.
//
// The pattern depends on nothing but an element's position. So ranks that would agree still agree,
// and a forward pass that is repeated for checkpointing takes the same path again.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <optional>

#include "kernels/values.h"

namespace vgpu {

// Whether the tensor is too large to be computed. It is always false unless weightless.
bool isLarge(const Tensor& tensor);
bool hasLarge(c10::ArrayRef<IValue> values);

// Returns the work that takes the place of an operator which has a large tensor. It may be run
// later, on any thread. `arguments` and `results` are CPU tensors, over the memory of the real
// ones.
std::function<void()> weightlessWork(const c10::OperatorHandle& op, Stack arguments, Stack results);

// Replaces the large tensors that the operator only reads with ones that take no memory.
Stack withBlankInputs(const c10::OperatorHandle& op, Stack arguments);

// Allocates an operator's results on `device` without running it, and resizes its `out` arguments.
// Returns nothing if their shapes depend on values, or if torch cannot tell them.
std::optional<Stack> allocateResults(const c10::OperatorHandle& op, const Stack& arguments,
                                     c10::Device device);

// A copy of plain bytes may be one of a whole storage, of any type. So it is never skipped, and is
// made without touching blank pages.
bool copiesBytes(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments);
std::function<void()> sparseCopy(const Stack& arguments);

}  // namespace vgpu
