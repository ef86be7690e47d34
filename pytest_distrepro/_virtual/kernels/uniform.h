// A short cut for the integers and masks that a weightless process makes of large tensors.
//
// `trunc_normal_` compares each weight with its bounds, and a rotary embedding may shift the bits
// of its activations. Integers are computed, so that would cost the time and the memory that were
// saved. But memory that was never written holds only zeros. If all that a pointwise operator reads
// is such memory, all elements of its result are equal, and one of them is computed.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/values.h"

namespace vgpu {

// Whether this is a pointwise operator with enough integer results for the short cut to pay.
bool mayBeUniform(const c10::OperatorHandle& op, const Stack& results);

// Fills `result` and returns true, or returns false if its elements may differ. All tensors are
// CPU tensors over a card's memory, or single numbers.
bool storeIfUniform(const c10::OperatorHandle& op, Stack arguments, const Tensor& result);

}  // namespace vgpu
