// Puts a wrapper in front of each of aten's CUDA kernels, which turns its calls into `Call`s. A
// weightless process wraps the CPU kernels too, so that a model costs no memory on the host either.
#include <c10/cuda/CUDAStream.h>

#include <set>
#include <string>

#include "device/dry_run.h"
#include "kernels/allocators.h"
#include "kernels/call.h"
#include "kernels/python.h"
#include "kernels/skipping.h"

namespace vgpu {
namespace {

// These launch no kernel. They allocate, or copy through the runtime.
const std::set<std::string> kLeftAlone = {
    "aten::empty", "aten::empty_strided", "aten::resize_",   "aten::_resize_output_",
    "aten::set_",  "aten::record_stream", "aten::is_set_to", "aten::_local_scalar_dense"};

// These have one kernel for all devices, which takes a path of its own for CUDA.
const std::set<std::string> kSharedKernels = {
    "aten::copy_", "aten::convolution", "aten::ldexp.Tensor", "aten::ldexp.out", "aten::ldexp_"};

class CudaWrapper : public c10::OperatorKernel {
 public:
  explicit CudaWrapper(const c10::OperatorHandle& op)
      : cudaKernel_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        isCopy_(op.schema().name() == "aten::copy_") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    if (DryRun::active()) return cudaKernel_.callBoxed(op, keys, stack);
    const auto arguments = torch::jit::last(*stack, count);
    if (isCopy_ && crossesDevices(arguments)) {
      const bool skips = hasLarge(arguments) && !copiesBytes(op, arguments);
      const Skipping skipping(skips ? Skip::kEverything : skipOnThisThread());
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

class WeightlessCpuWrapper : public c10::OperatorKernel {
 public:
  explicit WeightlessCpuWrapper(const c10::OperatorHandle& op)
      : cpuKernel_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    if (const auto results = runWeightless(op, torch::jit::last(*stack, count))) {
      torch::jit::drop(*stack, count);
      stack->insert(stack->end(), results->begin(), results->end());
      return;
    }
    const Skipping computing(Skip::kNothing);  // A small call may have large temporaries.
    cpuKernel_.callBoxed(op, keys, stack);
  }

 private:
  // Returns nothing if the kernel itself has to run.
  static std::optional<Stack> runWeightless(const c10::OperatorHandle& op,
                                            c10::ArrayRef<IValue> given) {
    if (skipOnThisThread() == Skip::kNothing) return std::nullopt;
    const Skipping bySize(Skip::kLarge);  // Skipping everything is for the device's work alone.
    if (copiesBytes(op, given)) {
      sparseCopy(given.vec())();
      return Stack{given[0]};
    }
    if (!hasLarge(given)) return std::nullopt;
    const Stack arguments = given.vec();
    const std::optional<Stack> results = allocateResults(op, arguments, c10::kCPU);
    if (results) weightlessWork(op, arguments, *results)();
    return results;
  }

  c10::SafeKernelFunction cpuKernel_;
};

// A kernel that is skipped from outside, such as one of Triton's, leaves its results as they were
// allocated. So in a weightless process new floats on the card start as zeros.
class ClearingWrapper : public c10::OperatorKernel {
 public:
  explicit ClearingWrapper(const c10::OperatorHandle& op)
      : allocate_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    allocate_.callBoxed(op, keys, stack);
    const Tensor& made = stack->back().toTensor();
    if (DryRun::active() || !made.is_floating_point() || made.numel() == 0) return;
    const c10::DeviceIndex device = made.device().index();
    Stream& stream = streamOf(c10::cuda::getCurrentCUDAStream(device).stream(), device);
    enqueue(stream, {"clearing", [start = made.mutable_data_ptr(), size = made.storage().nbytes()] {
                       clearMemory(start, size);
                       return true;
                     }});
  }

 private:
  c10::SafeKernelFunction allocate_;
};

bool allocates(const c10::OperatorHandle& op, c10::DispatchKey key) {
  const std::string& name = op.schema().name();
  return (name == "aten::empty" || name == "aten::empty_strided") &&
         op.hasKernelForDispatchKey(key) && !op.schema().is_mutable();
}

bool computes(const c10::OperatorHandle& op, c10::DispatchKey key) {
  const c10::FunctionSchema& schema = op.schema();
  // From torch 2.16 on, FSDP has CUDA kernels of its own.
  const bool isTorchs = schema.name().starts_with("aten::") || schema.name().starts_with("fsdp::");
  if (!isTorchs || kLeftAlone.contains(schema.name())) return false;
  if (kSharedKernels.contains(c10::toString(schema.operator_name()))) return true;
  return op.hasKernelForDispatchKey(key) && !isView(op);
}

// torch warns when a kernel is replaced, though only of the first.
struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <class Wrapper>
void wrapKernels(c10::DispatchKey key,
                 bool (*needsWrapper)(const c10::OperatorHandle&, c10::DispatchKey)) {
  NoWarnings silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;  // Never undone.
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !needsWrapper(*op, key)) continue;
    auto wrapper = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op));
    registrations.push_back(dispatcher.registerImpl(name, key, std::move(wrapper), std::nullopt,
                                                    nullptr, "virtual GPUs"));
  }
}

}  // namespace

EXPORTED void wrapCudaKernels() {
  wrapKernels<CudaWrapper>(c10::DispatchKey::CUDA, computes);
  followDeviceAllocations();
}

EXPORTED void skipLargeKernels() {
  becomeWeightless();
  allocateHostTensorsLazily();
  wrapKernels<WeightlessCpuWrapper>(c10::DispatchKey::CPU, computes);
  wrapKernels<ClearingWrapper>(c10::DispatchKey::CUDA, allocates);
}

}  // namespace vgpu
