#include "kernels/call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "cuda/status.h"
#include "device/dry_run.h"
#include "device/faults.h"
#include "kernels/accesses.h"
#include "kernels/skipping.h"
#include "kernels/uniform.h"

namespace vgpu {
namespace {

bool isDenseOnDevice(const Tensor& tensor) {
  return tensor.is_cuda() && tensor.layout() == c10::kStrided && !tensor.is_quantized() &&
         !tensor.is_nested();
}

// A host tensor is passed to a kernel by value.
Tensor asKernelArgument(const Tensor& tensor) {
  if (tensor.is_cuda()) return hostView(tensor);
  const PlainDispatch plain;
  Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);  // It promotes as a Python number does.
  }
  return copy;
}

// The CPU kernel may have resized an `out=` argument, which moves it to memory of its own.
void writeBack(const Tensor& written, const Tensor& original) {
  if (!original.defined()) return;
  if (written.sizes() != original.sizes()) {
    original.resize_(written.sizes()).copy_(written.clone());
  } else if (written.const_data_ptr() != original.const_data_ptr()) {
    original.copy_(written);
  }
}

}  // namespace

Call::Call(const c10::OperatorHandle& op, Stack arguments)
    : op_(op), arguments_(std::move(arguments)) {
  const auto note = [&](c10::Device device) {
    if (!device.is_cuda() || !device.has_index()) return;
    if (!std::ranges::count(devices_, device.index())) devices_.push_back(device.index());
  };
  for (const IValue& argument : arguments_) {
    if (argument.isDevice()) note(argument.toDevice());
    forEachTensor(argument, [&](const Tensor& tensor) {
      if (tensor.defined()) note(tensor.device());
    });
  }
  if (devices_.empty()) devices_.push_back(c10::cuda::current_device());
}

Stack Call::run(const c10::SafeKernelFunction& cudaKernel, c10::DispatchKeySet keys) {
  C10_CUDA_CHECK(deviceStatus());
  forkGenerator();
  Stack results = arguments_;
  bool stopped = false;
  {
    DryRun dryRun;
    try {
      cudaKernel.callBoxed(op_, keys, &results);
    } catch (...) {
      if (!dryRun.stopped) throw;
    }
    if (!dryRun.launched && !dryRun.stopped) return results;
    stopped = dryRun.stopped;
  }
  if (!op_.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    throw NoTwin(refusal(op_.schema().name() + ", which has no CPU kernel",
                         "use other operators, or run this part on the CPU"));
  }
  if (stopped || !canQueue(results)) return runAfterWaiting();
  queueTwin(results);
  return results;
}

// The numbers follow from the CUDA generator's state alone, so saving and restoring that works.
void Call::forkGenerator() {
  const auto index = op_.schema().argumentIndexWithName("generator");
  if (!index) return;
  const IValue& given = arguments_[*index];
  at::Generator generator = given.isNone()
                                ? at::globalContext().defaultGenerator({c10::kCUDA, devices_[0]})
                                : given.toGenerator();
  if (!generator.device().is_cuda()) return;  // The dry run objects.
  std::lock_guard held(generator.mutex());
  const uint64_t state[] = {generator.current_seed(), generator.get_offset()};
  const std::string_view bytes(reinterpret_cast<const char*>(state), sizeof state);
  cpuGenerator_ = at::detail::createCPUGenerator(std::hash<std::string_view>()(bytes));
  generator.set_offset(state[1] + 4);  // The dry run may stop before it advances the generator.
}

// Whether all that it produces is plain memory of one device, which one stream can fill later.
bool Call::canQueue(const Stack& results) const {
  bool can = devices_.size() == 1;
  const auto check = [&](const Tensor& tensor) {
    can &= !tensor.defined() || isDenseOnDevice(tensor);
  };
  for (const IValue& result : results) forEachTensor(result, check);
  for (size_t i = 0; i < arguments_.size(); i++) {
    if (isWritten(op_.schema().arguments()[i])) forEachTensor(arguments_[i], check);
  }
  return can;
}

Stream& Call::stream() const {
  return streamOf(c10::cuda::getCurrentCUDAStream(devices_[0]).stream(), devices_[0]);
}

void Call::noteAccesses(const Mark& end, const Stack& results) const {
  if (!isWatched()) return;
  const c10::ArrayRef<const IValue> arguments(arguments_.data(), arguments_.size());
  noteUse(end, useOf(accessesOf(op_, arguments, results, isOnDevice, end.reached())));
}

Stack Call::hostArguments() const {
  Stack onHost;
  onHost.reserve(arguments_.size());
  for (size_t i = 0; i < arguments_.size(); i++) {
    if (op_.schema().arguments()[i].name() == "generator") {
      onHost.emplace_back(cpuGenerator_);
    } else if (arguments_[i].isDevice()) {
      onHost.emplace_back(c10::Device(c10::kCPU));
    } else {
      onHost.push_back(mapTensors(arguments_[i], asKernelArgument));
    }
  }
  return onHost;
}

std::function<void()> Call::workFor(const Stack& results) const {
  std::function<void()> work = wholeWorkFor(results);
  if (!mayBeUniform(op_, results) || copiesBytes(op_, arguments_)) return work;
  return [op = op_, arguments = hostArguments(), target = hostView(results[0].toTensor()), work] {
    if (!storeIfUniform(op, arguments, target)) work();
  };
}

std::function<void()> Call::wholeWorkFor(const Stack& results) const {
  Stack targets;
  for (const IValue& result : results) targets.push_back(mapTensors(result, hostView));
  if (copiesBytes(op_, arguments_)) return sparseCopy(hostArguments());
  if (hasLarge(arguments_) || hasLarge(results)) {
    return weightlessWork(op_, hostArguments(), std::move(targets));
  }
  return [op = op_, arguments = hostArguments(), targets = std::move(targets)] {
    storeResults(op, runTwin(op, arguments), targets);
  };
}

// A kernel that fails makes the device fail, as on a card. But if the fault is ours, and the step
// runs at once, the call itself raises and the device is unharmed.
void Call::queueTwin(const Stack& results) const {
  thread_local std::string refused;
  auto kernel = [work = workFor(results), caller = std::this_thread::get_id()] {
    try {
      work();
    } catch (const c10::Error& error) {
      throw std::runtime_error(error.what_without_backtrace());
    } catch (const NoTwin& error) {
      if (std::this_thread::get_id() != caller) throw;
      refused = error.what();
    }
    return true;
  };
  const Mark end = enqueue(stream(), {op_.schema().name().c_str(), std::move(kernel)});
  if (!refused.empty()) throw NoTwin(std::exchange(refused, {}));
  noteAccesses(end, results);
  if (launchesBlock()) {
    stallUntil(markOf(stream()));
    C10_CUDA_CHECK(deviceStatus());
  }
}

Stack Call::runAfterWaiting() const {
  for (const c10::DeviceIndex device : devices_) {
    c10::cuda::getCurrentCUDAStream(device).synchronize();
  }
  if (hasLarge(arguments_) && canQueue({})) {
    if (const auto results = allocateResults(op_, arguments_, {c10::kCUDA, devices_[0]})) {
      queueTwin(*results);
      return *results;
    }
  }
  return runTwinNow();
}

Stack Call::runTwinNow() const {
  noteAccesses(markOf(stream()), {});
  const Stack onHost = hostArguments();
  const Stack inputs = hasLarge(arguments_) ? withBlankInputs(op_, onHost) : onHost;
  Stack results = runTwin(op_, inputs, /*narrows=*/true);

  const c10::FunctionSchema& schema = op_.schema();
  for (size_t i = 0; i < arguments_.size(); i++) {
    if (!isWritten(schema.arguments()[i])) continue;
    const auto written = tensorsIn(onHost[i]);
    const auto originals = tensorsIn(arguments_[i]);
    for (size_t j = 0; j < originals.size(); j++) writeBack(written[j], originals[j]);
  }
  const c10::Device device(c10::kCUDA, devices_[0]);
  const auto toDevice = [&](const Tensor& tensor) { return tensor.to(device); };
  for (size_t i = 0; i < results.size(); i++) {
    const auto argument = argumentReturnedAs(schema, i);
    results[i] = argument ? arguments_[*argument] : mapTensors(results[i], toDevice);
  }
  return results;
}

}  // namespace vgpu
