#include "kernels/twin.h"

#include <algorithm>
#include <string_view>

namespace vgpu {
namespace {

bool nameHas(const c10::OperatorHandle& op, std::initializer_list<std::string_view> parts) {
  const std::string& name = op.schema().name();
  return std::ranges::any_of(parts, [&](auto part) { return name.find(part) != name.npos; });
}

bool isNarrow(c10::ScalarType type) { return type == c10::kHalf || type == c10::kBFloat16; }

bool anyIsNarrow(const Stack& arguments) {
  bool found = false;
  for (const IValue& argument : arguments) {
    forEachTensor(argument, [&](const Tensor& tensor) {
      found |= tensor.defined() && isNarrow(tensor.scalar_type());
    });
  }
  return found;
}

// On a GPU these work in float32 and round once, and the norms keep their statistics in float32.
// Their 16-bit CPU kernels do otherwise, or are very slow.
bool worksInFloat32(const c10::OperatorHandle& op) {
  return nameHas(op, {"::mm", "::bmm", "::addmm", "addbmm", "::addmv", "conv", "softmax",
                      "batch_norm", "layer_norm", "group_norm", "weight_norm"});
}

IValue widened(const c10::Argument& argument, const IValue& value) {
  if (argument.name() == "half_to_float") return false;
  if (argument.name().ends_with("dtype") && value.isInt() && isNarrow(value.toScalarType())) {
    return c10::kFloat;
  }
  return mapTensors(value, [](const Tensor& tensor) {
    return isNarrow(tensor.scalar_type()) ? tensor.to(c10::kFloat) : tensor;
  });
}

Stack callCpuKernel(const c10::OperatorHandle& op, Stack stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

Stack callInFloat32(const c10::OperatorHandle& op, const Stack& arguments) {
  const auto& declared = op.schema().arguments();
  Stack wide;
  for (size_t i = 0; i < arguments.size(); i++) wide.push_back(widened(declared[i], arguments[i]));
  Stack results = callCpuKernel(op, wide);
  for (size_t i = 0; i < arguments.size(); i++) {
    if (!isWritten(declared[i])) continue;
    const auto originals = tensorsIn(arguments[i]);
    const auto written = tensorsIn(wide[i]);
    for (size_t j = 0; j < originals.size(); j++) {
      if (!originals[j].is_same(written[j])) originals[j].copy_(written[j]);
    }
  }
  return results;
}

void storeResult(const c10::OperatorHandle& op, const Tensor& result, const Tensor& target) {
  if (!target.defined() || target.numel() == 0) return;
  if (result.defined() && result.numel() == target.numel()) {
    if (result.const_data_ptr() != target.const_data_ptr()) {
      target.copy_(result.reshape(target.sizes()));
    }
    return;
  }
  // Outside training only the CUDA kernel saves statistics, and only its own backward reads them.
  TORCH_CHECK(nameHas(op, {"batch_norm"}), "its CPU kernel gives no result of the shape ",
              target.sizes());
  target.zero_();
}

}  // namespace

bool isWritten(const c10::Argument& argument) {
  // The batch norms' schemas do not admit to updating their running statistics.
  if (argument.name().starts_with("running_")) return true;
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool isView(const c10::OperatorHandle& op) {
  return std::ranges::any_of(op.schema().returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

Stack runTwin(const c10::OperatorHandle& op, const Stack& arguments) {
  const PlainDispatch plain;
  if (!anyIsNarrow(arguments)) return callCpuKernel(op, arguments);
  if (worksInFloat32(op)) return callInFloat32(op, arguments);
  try {
    return callCpuKernel(op, arguments);
  } catch (const c10::Error&) {
    // The CUDA code accepted these types. An operator over lists may already have written some.
    if (nameHas(op, {"_foreach", "_fused"})) throw;
    return callInFloat32(op, arguments);
  }
}

void storeResults(const c10::OperatorHandle& op, const Stack& results, const Stack& targets) {
  const PlainDispatch plain;
  for (size_t i = 0; i < targets.size(); i++) {
    const auto from = tensorsIn(results[i]);
    const auto to = tensorsIn(targets[i]);
    for (size_t j = 0; j < to.size(); j++) storeResult(op, from.at(j), to[j]);
  }
}

}  // namespace vgpu
