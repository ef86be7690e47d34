#include "kernels/skipping.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <iterator>
#include <random>

#include "device/weightless.h"
#include "kernels/python.h"
#include "kernels/twin.h"

namespace vgpu {
namespace {

constexpr int64_t kPatternLength = 2 * kMostComputedFloats;

bool holdsFloats(const Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

bool holdsBytes(const Tensor& tensor) {
  return tensor.scalar_type() == c10::kByte || tensor.scalar_type() == c10::kChar;
}

bool isPlainlyStrided(const Tensor& tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized();
}

// Unlike `isLarge`, this does not ask what the calling thread skips.
bool isOversized(const Tensor& tensor) {
  if (!isPlainlyStrided(tensor)) return false;
  const size_t count = tensor.numel();
  if (holdsFloats(tensor)) return count > kMostComputedFloats;
  return holdsBytes(tensor) && count > kMostComputedBytes;
}

const Tensor& pattern() {
  static const Tensor* const numbers = [] {
    auto* made = new Tensor(at::empty({kPatternLength}, c10::kFloat));
    std::minstd_rand source(2718);
    std::uniform_real_distribution<float> between(0.05f, 0.95f);
    std::generate_n(made->mutable_data_ptr<float>(), kPatternLength,
                    [&] { return between(source); });
    return made;
  }();
  return *numbers;
}

// Its rows are overlapping windows of the pattern. A dimension that is too long for that repeats.
Tensor patternShapedLike(const Tensor& tensor) {
  std::vector<int64_t> strides(tensor.dim(), 0);
  int64_t length = 1;
  for (int64_t dimension = tensor.dim() - 1; dimension >= 0; dimension--) {
    if (length + tensor.size(dimension) > kPatternLength) continue;
    strides[dimension] = 1;
    length += tensor.size(dimension);
  }
  return pattern().narrow(0, 0, length).to(tensor.dtype()).as_strided(tensor.sizes(), strides);
}

// It keeps the strides, which some kernels check. Its pages are never written, and so cost nothing.
Tensor zerosShapedLike(const Tensor& tensor) {
  const Tensor zeros = tensor.new_empty_strided(tensor.sizes(), tensor.strides());
  clearMemory(zeros.mutable_data_ptr(), zeros.storage().nbytes());
  return zeros;
}

void storeSkipped(const Tensor& target) {
  if (!isPlainlyStrided(target) || target.numel() == 0) return;
  if (holdsFloats(target) && !isOversized(target)) {
    target.copy_(pattern().narrow(0, 0, target.numel()).view(target.sizes()));
  } else if (target.is_non_overlapping_and_dense()) {
    clearMemory(target.mutable_data_ptr(), target.nbytes());
  }
}

// Returns all that the operator fills. A small tensor that it only updates can keep its values.
std::vector<Tensor> outputsOf(const c10::OperatorHandle& op, const Stack& arguments,
                              const Stack& results) {
  const c10::FunctionSchema& schema = op.schema();
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < results.size(); i++) {
    if (schema.returns()[i].alias_info()) continue;
    std::ranges::copy(tensorsIn(results[i]), std::back_inserter(outputs));
  }
  for (size_t i = 0; i < arguments.size(); i++) {
    if (!isWritten(schema.arguments()[i])) continue;
    const bool isReplaced = schema.arguments()[i].is_out() || schema.name() == "aten::copy_";
    forEachTensor(arguments[i], [&](const Tensor& tensor) {
      if (isReplaced || isOversized(tensor)) outputs.push_back(tensor);
    });
  }
  return outputs;
}

bool makesIntegers(const c10::OperatorHandle& op, const std::vector<Tensor>& outputs) {
  // Only their own backward reads the indices and masks of these, and that is skipped too.
  if (nameHas(op, {"pool", "dropout"})) return false;
  return std::ranges::any_of(outputs, [](const Tensor& output) {
    return output.defined() && output.numel() > 0 && !holdsFloats(output) && !isOversized(output);
  });
}

bool worksOnEachPosition(const c10::OperatorHandle& op, const Stack& arguments) {
  // One overload takes its scalars as a tensor, from which positions cannot simply be left out.
  const auto scalars = op.schema().argumentIndexWithName("scalars");
  if (scalars && arguments[*scalars].isTensor()) return false;
  return nameHas(op, {"_foreach", "::_fused"}) && arguments[0].isTensorList();
}

// Takes out of each list the positions at which any list has a large tensor.
void keepSmallPositions(Stack& arguments, Stack& results) {
  std::vector<bool> isSmall(arguments[0].toListRef().size(), true);
  const auto isFullList = [&](const IValue& value) {
    return value.isList() && value.toListRef().size() == isSmall.size();
  };
  for (const IValue& argument : arguments) {
    if (!isFullList(argument) || !argument.isTensorList()) continue;
    for (size_t i = 0; i < isSmall.size(); i++) {
      if (isOversized(argument.toListRef()[i].toTensor())) isSmall[i] = false;
    }
  }
  for (Stack* values : {&arguments, &results}) {
    for (IValue& value : *values) {
      if (!isFullList(value)) continue;
      c10::impl::GenericList kept(value.toList().elementType());
      for (size_t i = 0; i < isSmall.size(); i++) {
        if (isSmall[i]) kept.push_back(value.toListRef()[i]);
      }
      value = kept;
    }
  }
}

std::function<void()> computeSmallPositions(const c10::OperatorHandle& op, Stack arguments,
                                            Stack results, std::vector<Tensor> outputs) {
  keepSmallPositions(arguments, results);
  return [op, arguments, results, outputs] {
    const PlainDispatch plain;
    std::ranges::for_each(outputs, storeSkipped);
    if (!arguments[0].toListRef().empty()) storeResults(op, runTwin(op, arguments), results);
  };
}

std::function<void()> computeIntegers(const c10::OperatorHandle& op, Stack arguments, Stack results,
                                      std::vector<Tensor> outputs) {
  for (IValue& result : results) {
    result =
        mapTensors(result, [](const Tensor& each) { return isOversized(each) ? Tensor() : each; });
  }
  std::erase_if(outputs, [](const Tensor& output) { return !isOversized(output); });
  return [op, arguments, results, outputs] {
    const PlainDispatch plain;
    storeResults(op, runTwin(op, withBlankInputs(op, arguments)), results);
    std::ranges::for_each(outputs, storeSkipped);
  };
}

// torch can tell the shape of `x[mask]` once the mask has become the indices that it stands for.
IValue withoutMasks(const IValue& indices) {
  c10::impl::GenericList expanded(indices.toList().elementType());
  for (const IValue& index : indices.toListRef()) {
    const bool isMask = index.isTensor() && index.toTensor().defined() &&
                        index.toTensor().scalar_type() == c10::kBool;
    if (!isMask) {
      expanded.push_back(index);
      continue;
    }
    for (const Tensor& places : index.toTensor().nonzero().unbind(1)) expanded.push_back(places);
  }
  return expanded;
}

Tensor emptyLike(const Tensor& tensor, c10::Device device) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
}

Tensor onMeta(const Tensor& tensor) {
  // A Python number stays as it is, because it promotes unlike a tensor.
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  return emptyLike(tensor, c10::kMeta);
}

// Runs the operator's meta kernel, which gives the shapes of its results and resizes `onMeta`.
std::optional<Stack> describeResults(const c10::OperatorHandle& op, const Stack& onMeta) {
  Stack results = onMeta;
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &results);
  } catch (const std::exception&) {
    forgetPythonError();  // Many meta kernels are written in Python.
    return std::nullopt;
  }
  return results;
}

// Some meta kernels take fewer types than the real ones. That of `_grouped_mm` takes only bfloat16.
std::optional<Stack> describeByWayOfBfloat16(const c10::OperatorHandle& op, Stack onMeta) {
  if (op.schema().is_mutable() || !onMeta[0].isTensor()) return std::nullopt;
  const c10::ScalarType type = onMeta[0].toTensor().scalar_type();
  if (!c10::isFloatingType(type)) return std::nullopt;
  const auto convert = [](Stack& values, c10::ScalarType from, c10::ScalarType to) {
    for (IValue& value : values) {
      value = mapTensors(value, [&](const Tensor& tensor) {
        if (tensor.scalar_type() != from) return tensor;
        return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().dtype(to));
      });
    }
  };
  convert(onMeta, type, c10::kBFloat16);
  std::optional<Stack> results = describeResults(op, onMeta);
  if (results) convert(*results, c10::kBFloat16, type);
  return results;
}

bool isInPlace(const c10::FunctionSchema& schema) {
  const auto isAlias = [](const c10::Argument& result) { return result.alias_info() != nullptr; };
  return schema.name().ends_with("_") && schema.is_mutable() &&
         std::ranges::all_of(schema.returns(), isAlias);
}

}  // namespace

bool isLarge(const Tensor& tensor) {
  if (!isWeightless() || !isPlainlyStrided(tensor)) return false;
  if (holdsFloats(tensor)) return isSkipped(Element::kFloat, tensor.numel());
  const bool isPacked = holdsBytes(tensor) && tensor.is_cuda();
  return isSkipped(isPacked ? Element::kByte : Element::kOther, tensor.numel());
}

bool hasLarge(c10::ArrayRef<IValue> values) {
  if (!isWeightless()) return false;
  bool found = false;
  for (const IValue& value : values) {
    forEachTensor(value, [&](const Tensor& tensor) { found |= isLarge(tensor); });
  }
  return found;
}

std::function<void()> weightlessWork(const c10::OperatorHandle& op, Stack arguments,
                                     Stack results) {
  std::vector<Tensor> outputs = outputsOf(op, arguments, results);
  if (!skipsEverything()) {
    if (worksOnEachPosition(op, arguments)) {
      return computeSmallPositions(op, std::move(arguments), std::move(results), outputs);
    }
    if (makesIntegers(op, outputs)) {
      return computeIntegers(op, std::move(arguments), std::move(results), outputs);
    }
  }
  return [outputs = std::move(outputs)] {
    const PlainDispatch plain;
    std::ranges::for_each(outputs, storeSkipped);
  };
}

Stack withBlankInputs(const c10::OperatorHandle& op, Stack arguments) {
  const PlainDispatch plain;
  const bool ranks =
      nameHas(op, {"topk", "sort", "max", "min", "kthvalue", "median", "multinomial"});
  const auto blank = [&](const Tensor& tensor) {
    if (!isOversized(tensor) || !holdsFloats(tensor)) return tensor;
    return ranks ? patternShapedLike(tensor) : zerosShapedLike(tensor);
  };
  for (size_t i = 0; i < arguments.size(); i++) {
    if (!isWritten(op.schema().arguments()[i])) arguments[i] = mapTensors(arguments[i], blank);
  }
  return arguments;
}

std::optional<Stack> allocateResults(const c10::OperatorHandle& op, const Stack& arguments,
                                     c10::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  if (isInPlace(schema)) return Stack(schema.returns().size(), arguments[0]);
  if (!schema.returns().empty() && schema.returns()[0].type() == c10::BoolType::get()) {
    return std::nullopt;  // An answer such as that of `equal` has to be computed.
  }

  Stack described = arguments;
  if (schema.name() == "aten::index") described[1] = withoutMasks(described[1]);
  std::optional<Stack> results;
  {
    const PlainDispatch plain;
    for (IValue& argument : described) {
      argument = argument.isDevice() ? c10::Device(c10::kMeta) : mapTensors(argument, onMeta);
    }
    results = describeResults(op, described);
    if (!results) results = describeByWayOfBfloat16(op, described);
  }
  if (!results) return std::nullopt;

  for (size_t i = 0; i < arguments.size(); i++) {
    if (!schema.arguments()[i].is_out()) continue;
    const auto resized = tensorsIn(described[i]);
    const auto originals = tensorsIn(arguments[i]);
    for (size_t j = 0; j < originals.size(); j++) originals[j].resize_(resized[j].sizes());
  }
  const auto allocate = [&](const Tensor& shape) { return emptyLike(shape, device); };
  for (size_t i = 0; i < results->size(); i++) {
    const auto argument = argumentReturnedAs(schema, i);
    (*results)[i] = argument ? arguments[*argument] : mapTensors((*results)[i], allocate);
  }
  return results;
}

bool copiesBytes(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  if (!isWeightless() || skipsEverything()) return false;
  if (op.schema().name() != "aten::copy_") return false;
  const Tensor& to = arguments[0].toTensor();
  const Tensor& from = arguments[1].toTensor();
  return isPlainlyStrided(to) && isPlainlyStrided(from) && holdsBytes(to) &&
         to.dtype() == from.dtype() && to.sizes() == from.sizes() && to.is_contiguous() &&
         from.is_contiguous() && size_t(to.numel()) > kMostComputedFloats;
}

std::function<void()> sparseCopy(const Stack& arguments) {
  return [to = arguments[0].toTensor(), from = arguments[1].toTensor()] {
    copySparsely(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
  };
}

}  // namespace vgpu
