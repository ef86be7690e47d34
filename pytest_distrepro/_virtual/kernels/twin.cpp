#include "kernels/twin.h"

#include <algorithm>
#include <string_view>

#include "device/faults.h"

namespace vgpu {
namespace {

// A rule that gives each type the one to compute it in. Most stay as they are.
using Widening = c10::ScalarType (*)(c10::ScalarType);

c10::ScalarType widenFloats(c10::ScalarType type) {
  if (type == c10::kComplexHalf) return c10::kComplexFloat;
  return c10::isReducedFloatingType(type) ? c10::kFloat : type;
}

c10::ScalarType widenSmallIntegers(c10::ScalarType type) {
  return c10::isIntegralType(type, /*includeBool=*/true) ? c10::kLong : type;
}

c10::ScalarType widenIntegersToFloats(c10::ScalarType type) {
  return c10::isIntegralType(type, /*includeBool=*/true) ? c10::kDouble : type;
}

bool namesType(const c10::Argument& argument, const IValue& value) {
  return argument.name().ends_with("dtype") && value.isInt();
}

// Returns the type of the first tensor that the rule changes. If there is none, a type that is
// asked for counts, as when a softmax in float32 is to give its gradient in float16.
std::optional<c10::ScalarType> firstWidened(const c10::OperatorHandle& op, const Stack& arguments,
                                            Widening widen) {
  std::optional<c10::ScalarType> found;
  for (const IValue& argument : arguments) {
    forEachTensor(argument, [&](const Tensor& tensor) {
      if (found || !tensor.defined()) return;
      if (widen(tensor.scalar_type()) != tensor.scalar_type()) found = tensor.scalar_type();
    });
  }
  for (size_t i = 0; !found && i < arguments.size(); i++) {
    if (!namesType(op.schema().arguments()[i], arguments[i])) continue;
    const c10::ScalarType asked = arguments[i].toScalarType();
    if (widen(asked) != asked) found = asked;
  }
  return found;
}

// On a GPU these work in float32 and round once, and the norms keep their statistics in float32.
// Their 16-bit CPU kernels do otherwise, or are very slow.
bool worksInFloat32(const c10::OperatorHandle& op) {
  return nameHas(op, {"::mm", "::bmm", "::addmm", "addbmm", "::addmv", "conv", "softmax",
                      "batch_norm", "layer_norm", "group_norm", "weight_norm"});
}

IValue widened(const c10::Argument& argument, const IValue& value, Widening widen) {
  if (argument.name() == "half_to_float") return false;
  if (namesType(argument, value)) return widen(value.toScalarType());
  // Masks and indices say where to compute, and must keep their meaning.
  const std::string& name = argument.name();
  const bool isSelector = name == "mask" || name == "condition" || name.starts_with("ind");
  if (isSelector && widen != widenFloats) return value;
  return mapTensors(value,
                    [&](const Tensor& tensor) { return tensor.to(widen(tensor.scalar_type())); });
}

Stack callCpuKernel(const c10::OperatorHandle& op, Stack stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

Stack callWidened(const c10::OperatorHandle& op, const Stack& arguments, Widening widen,
                  bool narrows) {
  const auto& declared = op.schema().arguments();
  Stack wide;
  for (size_t i = 0; i < arguments.size(); i++) {
    wide.push_back(widened(declared[i], arguments[i], widen));
  }
  Stack results = callCpuKernel(op, wide);
  for (size_t i = 0; i < arguments.size(); i++) {
    if (!isWritten(declared[i])) continue;
    const auto originals = tensorsIn(arguments[i]);
    const auto written = tensorsIn(wide[i]);
    for (size_t j = 0; j < originals.size(); j++) {
      if (originals[j].is_same(written[j])) continue;
      originals[j].resize_(written[j].sizes()).copy_(written[j]);
    }
  }
  if (!narrows) return results;
  const c10::ScalarType narrow = *firstWidened(op, arguments, widen);
  for (size_t i = 0; i < results.size(); i++) {
    if (i > 0 && widen(narrow) == c10::kLong) break;  // Any further results are indices or counts.
    results[i] = mapTensors(results[i], [&](const Tensor& result) {
      return result.scalar_type() == widen(narrow) ? result.to(narrow) : result;
    });
  }
  return results;
}

bool isAboutType(const c10::Error& error) {
  const auto says = [&](const char* words) { return error.msg().find(words) != std::string::npos; };
  return dynamic_cast<const c10::NotImplementedError*>(&error) || says("not implemented for") ||
         says("does not support complex") || says("expected scalar type");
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

bool nameHas(const c10::OperatorHandle& op, std::initializer_list<std::string_view> parts) {
  const std::string& name = op.schema().name();
  return std::ranges::any_of(parts, [&](auto part) { return name.find(part) != name.npos; });
}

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

std::optional<size_t> argumentReturnedAs(const c10::FunctionSchema& schema, size_t result) {
  const c10::AliasInfo* alias = schema.returns()[result].alias_info();
  for (size_t i = 0; alias && i < schema.arguments().size(); i++) {
    const c10::AliasInfo* candidate = schema.arguments()[i].alias_info();
    if (candidate && *candidate == *alias) return i;
  }
  return std::nullopt;
}

Stack runTwin(const c10::OperatorHandle& op, const Stack& arguments, bool narrows) {
  const PlainDispatch plain;
  const bool hasNarrowFloats = firstWidened(op, arguments, widenFloats).has_value();
  if (hasNarrowFloats && worksInFloat32(op))
    return callWidened(op, arguments, widenFloats, narrows);
  std::string lack;
  try {
    return callCpuKernel(op, arguments);
  } catch (const c10::Error& error) {
    // An operator over lists may already have written some of them.
    if (nameHas(op, {"_foreach", "_fused"})) throw;
    // CPU kernels refuse 16-bit floats in many wordings, so any error is worth a second try.
    if (hasNarrowFloats) return callWidened(op, arguments, widenFloats, narrows);
    if (!isAboutType(error)) throw;
    lack = error.msg();
  }
  for (const Widening widen : {widenSmallIntegers, widenIntegersToFloats}) {
    if (!firstWidened(op, arguments, widen)) continue;
    try {
      return callWidened(op, arguments, widen, narrows);
    } catch (const c10::Error& error) {
      if (!isAboutType(error)) throw;
    }
  }
  throw NoTwin(refusal(op.schema().name() + " of this type (" + lack + ")", "convert its tensors"));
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
