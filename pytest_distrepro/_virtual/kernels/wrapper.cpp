// Puts a wrapper in front of each of aten's CUDA kernels, which turns its calls into `Call`s.
#include <set>
#include <string>

#include "device/dry_run.h"
#include "kernels/call.h"

namespace vgpu {
namespace {

// These launch no kernel. They allocate, or copy through the runtime.
const std::set<std::string> kLeftAlone = {"aten::empty",
                                          "aten::empty_strided",
                                          "aten::resize_",
                                          "aten::_resize_output_",
                                          "aten::set_",
                                          "aten::record_stream",
                                          "aten::_local_scalar_dense"};

// These have one kernel for all devices, which takes a path of its own for CUDA.
const std::set<std::string> kSharedKernels = {
    "aten::copy_", "aten::convolution", "aten::ldexp.Tensor", "aten::ldexp.out", "aten::ldexp_"};

class Wrapper : public c10::OperatorKernel {
 public:
  explicit Wrapper(const c10::OperatorHandle& op)
      : cudaKernel_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        isCopy_(op.schema().name() == "aten::copy_") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    if (DryRun::active() || (isCopy_ && crossesDevices(torch::jit::last(*stack, count)))) {
      return cudaKernel_.callBoxed(op, keys, stack);
    }
    Call call(op, torch::jit::pop(*stack, count));
    for (IValue& result : call.run(cudaKernel_, keys)) stack->push_back(std::move(result));
  }

 private:
  // Such a copy is a memcpy, which the runtime really does.
  static bool crossesDevices(c10::ArrayRef<IValue> copy) {
    return copy[0].toTensor().device() != copy[1].toTensor().device();
  }

  c10::SafeKernelFunction cudaKernel_;
  bool isCopy_;
};

bool needsWrapper(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") || kLeftAlone.contains(schema.name())) return false;
  if (kSharedKernels.contains(c10::toString(schema.operator_name()))) return true;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) && !isView(op);
}

// torch warns when a kernel is replaced, though only of the first.
struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void wrapCudaKernels() {
  NoWarnings silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;  // Never undone.
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !needsWrapper(*op)) continue;
    auto wrapper = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op));
    registrations.push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::CUDA, std::move(wrapper), std::nullopt, nullptr, "virtual GPUs"));
  }
}

}  // namespace vgpu
