#include "kernels/uniform.h"

#include <ATen/EmptyTensor.h>

#include "device/weightless.h"
#include "kernels/skipping.h"
#include "kernels/twin.h"

namespace vgpu {
namespace {

constexpr int64_t kFewestUniform = 1 << 18;

bool readsAsZeros(const Tensor& tensor) {
  if (tensor.is_floating_point() && size_t(tensor.numel()) > kMostComputedFloats) return true;
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  return isBlank(tensor.const_data_ptr(), bytes);
}

}  // namespace

bool mayBeUniform(const c10::OperatorHandle& op, const Stack& results) {
  if (!isWeightless() || skipsEverything()) return false;
  if (results.size() != 1 || !results[0].isTensor()) return false;
  const Tensor& result = results[0].toTensor();
  if (!result.defined() || result.numel() < kFewestUniform || isLarge(result)) return false;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  const bool isPointwise = op.hasTag(at::Tag::pointwise) || op.schema().name() == "aten::copy_";
  return isPointwise && c10::isIntegralType(result.scalar_type(), /*includeBool=*/true) &&
         result.is_non_overlapping_and_dense();
}

bool storeIfUniform(const c10::OperatorHandle& op, Stack arguments, const Tensor& result) {
  const PlainDispatch plain;
  bool isUniform = true;
  for (size_t i = 0; i < arguments.size(); i++) {
    const bool isCopysTarget = i == 0 && op.schema().name() == "aten::copy_";
    const bool isRead = !op.schema().arguments()[i].is_out() && !isCopysTarget;
    arguments[i] = mapTensors(arguments[i], [&](const Tensor& tensor) {
      if (tensor.dim() == 0) return tensor;
      if (tensor.numel() == 1) return tensor.reshape({1});
      isUniform = isUniform && (!isRead || readsAsZeros(tensor));
      return tensor.new_zeros({1});
    });
  }
  if (!isUniform) return false;
  const c10::Scalar value = runTwin(op, arguments)[0].toTensor().item();
  if (value.toBool()) {
    result.fill_(value);
  } else {
    clearMemory(result.mutable_data_ptr(), result.nbytes());
  }
  return true;
}

}  // namespace vgpu
