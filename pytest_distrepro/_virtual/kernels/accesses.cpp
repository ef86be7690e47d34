#include "kernels/accesses.h"

#include <set>
#include <string_view>

#include "device/memory.h"
#include "kernels/allocators.h"
#include "kernels/twin.h"

namespace vgpu {
namespace {

// Subclasses and wrappers have no bytes of their own to point at.
bool isPlain(const Tensor& tensor) {
  const c10::TensorImpl& implementation = *tensor.unsafeGetTensorImpl();
  return typeid(implementation) == typeid(c10::TensorImpl) && tensor.has_storage() &&
         !implementation.is_python_dispatch() && tensor.numel() > 0;
}

// With `sliced`, it is the extent of the first slice along that dimension.
Extent extentOf(const Tensor& tensor, std::optional<int64_t> sliced = std::nullopt) {
  const size_t width = tensor.element_size();
  if (!sliced && tensor.is_non_overlapping_and_dense()) {
    return {tensor.const_data_ptr(), tensor.numel() * width};
  }
  std::vector<Repeat> dimensions;
  for (int64_t dimension = 0; dimension < tensor.dim(); dimension++) {
    if (dimension == sliced) continue;
    dimensions.push_back({tensor.stride(dimension) * width, size_t(tensor.size(dimension))});
  }
  return {tensor.const_data_ptr(), width, std::move(dimensions)};
}

// These touch only the part of their first argument that indices pick.
const std::set<std::string_view> kIndexing = {
    "aten::index",       "aten::index_select",     "aten::gather",
    "aten::take",        "aten::_index_put_impl_", "aten::index_add_",
    "aten::index_copy_", "aten::index_fill_",      "aten::index_reduce_",
    "aten::scatter_",    "aten::scatter_add_",     "aten::scatter_reduce_",
    "aten::put_"};

constexpr int64_t kMostFollowedIndices = 4096;

struct SliceIndex {
  int64_t dimension;
  Tensor index;
};

// Returns the index of a call that picks whole slices along one dimension.
std::optional<SliceIndex> sliceIndexOf(const c10::OperatorHandle& op,
                                       c10::ArrayRef<const IValue> arguments) {
  if (!nameHas(op, {"index"})) return std::nullopt;
  if (arguments[1].isInt()) return SliceIndex{arguments[1].toInt(), arguments[2].toTensor()};
  std::optional<SliceIndex> found;
  int64_t dimension = 0;
  for (const IValue& index : arguments[1].toListRef()) {
    if (index.isTensor() && index.toTensor().defined()) {
      if (found) return std::nullopt;
      found = SliceIndex{dimension, index.toTensor()};
    }
    dimension++;
  }
  return found;
}

std::shared_ptr<const std::vector<Extent>> pickedBy(const SliceIndex& by, const Tensor& tensor) {
  if (by.index.numel() > kMostFollowedIndices || tensor.dim() == 0) return nullptr;
  const bool isMask = by.index.element_size() == 1;
  if (isMask && by.index.dim() != 1) return nullptr;

  const PlainDispatch plain;
  Tensor places = by.index.is_cuda() ? hostView(by.index) : by.index;
  places = (isMask ? places.nonzero() : places).to(c10::kLong).contiguous();
  const int64_t dimension = c10::maybe_wrap_dim(by.dimension, tensor.dim());
  const Extent first = extentOf(tensor, dimension);
  auto picked = std::make_shared<std::vector<Extent>>(places.numel(), first);
  for (int64_t i = 0; i < places.numel(); i++) {
    int64_t place = places.const_data_ptr<int64_t>()[i];
    if (place < 0) place += tensor.size(dimension);
    (*picked)[i].start += place * tensor.stride(dimension) * tensor.element_size();
  }
  return picked;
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
                               const Stack& results, c10::function_ref<bool(const Tensor&)> counts,
                               bool hasRun) {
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
  for (size_t i = 0; i < results.size(); i++) {
    if (!op.schema().returns()[i].alias_info()) add(results[i], true);
  }
  if (kIndexing.contains(op.schema().name()) && counts(arguments[0].toTensor())) {
    Access& indexed = accesses.front();
    indexed.isIndexed = true;
    const auto by = hasRun ? sliceIndexOf(op, arguments) : std::nullopt;
    if (by) indexed.picked = pickedBy(*by, arguments[0].toTensor());
  }
  return accesses;
}

bool isOnDevice(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cuda() && isPlain(tensor) && tensor.storage().data() &&
         !isScratch(tensor.storage());
}

bool isPinned(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && isPlain(tensor) && blockAt(tensor.storage().data());
}

}  // namespace vgpu
