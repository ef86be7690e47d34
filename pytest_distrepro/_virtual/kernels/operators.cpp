#include "kernels/operators.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <set>
#include <string_view>

#include "device/dry_run.h"
#include "kernels/accesses.h"
#include "kernels/twin.h"

namespace vgpu {
namespace {

struct OpenOperator {
  std::string_view name;
  c10::StorageImpl* pinnedArgument = nullptr;
};

thread_local std::vector<OpenOperator> openOperators;

// They have CPU kernels, and look at no values.
const std::set<std::string_view> kOnlyDescribe = {"aten::set_", "aten::resize_", "aten::is_set_to"};

bool isAten(std::string_view name) { return name.starts_with("aten::"); }
bool isCollective(std::string_view name) { return name.starts_with("c10d::"); }
bool isFollowed(std::string_view name) { return isAten(name) || isCollective(name); }

bool touchesValues(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  // `tolist` and `numpy` are no operators, and this is the last one that they call.
  if (name == "aten::resolve_neg") return openOperators.size() == 1;
  if (name == "aten::copy_") return true;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !isView(op) &&
         !kOnlyDescribe.contains(name);
}

void enterOperator(const at::RecordFunction& call) {
  OpenOperator& opened = openOperators.emplace_back(OpenOperator{call.name()});
  if (!isWatched() || DryRun::active()) return;
  bool onDevice = false;
  for (const IValue& argument : call.inputs()) {
    forEachTensor(argument, [&](const Tensor& tensor) {
      onDevice |= tensor.defined() && tensor.is_cuda();
      if (isPinned(tensor)) opened.pinnedArgument = tensor.storage().unsafeGetStorageImpl();
    });
  }
  if (onDevice || !opened.pinnedArgument) return;
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (op && touchesValues(*op))
    noteHostUse(useOf(accessesOf(*op, call.inputs(), {}, isPinned, /*hasRun=*/false)));
}

}  // namespace

void followOperators() {
  const auto enter = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (isFollowed(call.name())) enterOperator(call);
    return nullptr;
  };
  const auto leave = [](const at::RecordFunction& call, at::ObserverContext*) {
    if (isFollowed(call.name()) && !openOperators.empty()) openOperators.pop_back();
  };
  at::addGlobalCallback(at::RecordFunctionCallback(enter, leave)
                            .needsInputs(true)
                            .scopes({at::RecordScope::FUNCTION}));
}

std::string calledOperator() {
  if (openOperators.empty()) return "";
  const auto collective = std::ranges::find_if(openOperators, isCollective, &OpenOperator::name);
  return std::string((collective == openOperators.end() ? openOperators[0] : *collective).name);
}

bool isInAtenOperator() { return !openOperators.empty() && isAten(openOperators.back().name); }

bool isInCollective() {
  return std::ranges::any_of(openOperators, isCollective, &OpenOperator::name);
}

std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> pinnedSideOfCopy() {
  if (openOperators.empty() || !openOperators.back().pinnedArgument) return std::nullopt;
  using Strong = c10::intrusive_ptr<c10::StorageImpl>;
  return c10::weak_intrusive_ptr(Strong::reclaim_copy(openOperators.back().pinnedArgument));
}

}  // namespace vgpu
