#include "kernels/accesses.h"

#include "device/memory.h"
#include "kernels/twin.h"

namespace vgpu {
namespace {

// Subclasses and wrappers have no bytes of their own to point at.
bool isPlain(const Tensor& tensor) {
  const c10::TensorImpl& implementation = *tensor.unsafeGetTensorImpl();
  return typeid(implementation) == typeid(c10::TensorImpl) && tensor.has_storage() &&
         !implementation.is_python_dispatch() && tensor.numel() > 0;
}

Extent extentOf(const Tensor& tensor) {
  const size_t width = tensor.element_size();
  if (tensor.is_non_overlapping_and_dense()) {
    return {tensor.const_data_ptr(), tensor.numel() * width};
  }
  std::vector<Repeat> dimensions;
  for (int64_t dimension = 0; dimension < tensor.dim(); dimension++) {
    dimensions.push_back({tensor.stride(dimension) * width, size_t(tensor.size(dimension))});
  }
  return {tensor.const_data_ptr(), width, std::move(dimensions)};
}

// A batch norm leaves its running statistics alone outside training, and in backward.
bool keepsStatistics(const c10::OperatorHandle& op, c10::ArrayRef<const IValue> arguments) {
  if (const auto training = op.schema().argumentIndexWithName("training")) {
    return !arguments[*training].toBool();
  }
  return op.schema().name().ends_with("backward");
}

}  // namespace

std::vector<Access> accessesOf(const c10::OperatorHandle& op, c10::ArrayRef<const IValue> arguments,
                               const Stack& results,
                               c10::function_ref<bool(const Tensor&)> counts) {
  std::vector<Access> accesses;
  const auto add = [&](const IValue& value, bool writes) {
    forEachTensor(value, [&](const Tensor& tensor) {
      if (counts(tensor)) accesses.push_back({extentOf(tensor), writes});
    });
  };
  for (size_t i = 0; i < arguments.size(); i++) {
    const c10::Argument& declared = op.schema().arguments()[i];
    const bool spared = declared.name().starts_with("running_") && keepsStatistics(op, arguments);
    add(arguments[i], isWritten(declared) && !spared);
  }
  for (const IValue& result : results) add(result, true);
  return accesses;
}

bool isOnDevice(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cuda() && isPlain(tensor) && tensor.storage().data();
}

bool isPinned(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && isPlain(tensor) && blockAt(tensor.storage().data());
}

}  // namespace vgpu
