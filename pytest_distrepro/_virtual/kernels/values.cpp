#include "kernels/values.h"

#include <c10/core/CPUAllocator.h>

namespace vgpu {
namespace {

bool holdsTensors(const IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

}  // namespace

void forEachTensor(const IValue& value, c10::function_ref<void(const Tensor&)> visit) {
  if (value.isTensor()) visit(value.toTensor());
  if (!holdsTensors(value)) return;
  for (const IValue& item : value.toListRef()) forEachTensor(item, visit);
}

std::vector<Tensor> tensorsIn(const IValue& value) {
  std::vector<Tensor> tensors;
  forEachTensor(value, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

IValue mapTensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!holdsTensors(value)) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(mapTensors(item, change));
  return changed;
}

Tensor hostView(const Tensor& tensor) {
  const c10::Storage& memory = tensor.storage();
  c10::DataPtr unowned(memory.data_ptr().get(), c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), memory.nbytes(), std::move(unowned),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

}  // namespace vgpu
