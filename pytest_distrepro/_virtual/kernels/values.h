// The tensors among an operator's boxed arguments and results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <vector>

namespace vgpu {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// Visits a tensor, or those of a list. Undefined ones too, so that positions can be compared.
void forEachTensor(const IValue& value, c10::function_ref<void(const Tensor&)> visit);
std::vector<Tensor> tensorsIn(const IValue& value);

// Replaces each defined tensor.
IValue mapTensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change);

// A CPU tensor over a device tensor's memory. Like a kernel's pointer, it does not keep that alive.
Tensor hostView(const Tensor& tensor);

}  // namespace vgpu
