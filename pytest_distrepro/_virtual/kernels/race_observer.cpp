// Tells the race detector what torch and Python know, and passes its races on to races.py.
//
// No Python code runs for an ordinary kernel: torch's own tracebacks only note each frame's place.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <mutex>

#include "device/progress.h"
#include "kernels/operators.h"
#include "kernels/python.h"
#include "races/detector.h"

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}

namespace vgpu {

// races.py declares these three too.
struct ReportedFrame {
  const char* file;
  const char* function;
  int line;
};

struct ReportedAccess {
  const char* op;
  const ReportedFrame* frames;  // Innermost first.
  int frameCount;
  int backwardPass;
  Runner runner;
  bool writes;
};

struct Callbacks {
  int (*numberBackwardPass)();
  bool (*isProgramsThread)();
  bool (*isTorchsOwnCallOnNccl2)();
  void (*report)(const ReportedAccess* first, const ReportedAccess* second, Memory memory);
};

namespace {

thread_local bool isInWaitForWork = false;

struct CallOrigin : Origin {
  bool pinnedTensorLives() const override { return pinned && !pinned->expired(); }

  std::string op = calledOperator();
  std::shared_ptr<torch::CapturedTraceback> traceback;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> pinned = pinnedSideOfCopy();
  int backwardPass = -1;
};

// A side of a race, in plain C for as long as this lives.
class SymbolizedAccess {
 public:
  explicit SymbolizedAccess(const Race::Side& side) {
    const auto& origin = static_cast<const CallOrigin&>(*side.origin);
    names_ = torch::symbolize({origin.traceback.get()});
    for (const uint64_t index : names_.tracebacks[0]) {
      const torch::unwind::Frame& frame = names_.all_frames[index];
      frames_.push_back({frame.filename.c_str(), frame.funcname.c_str(), int(frame.lineno)});
    }
    access = {origin.op.c_str(),   frames_.data(), int(frames_.size()),
              origin.backwardPass, side.runner,    side.writes};
  }

  ReportedAccess access;

 private:
  torch::SymbolizedTracebacks names_;
  std::vector<ReportedFrame> frames_;
};

void followFrees() {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  if (allocator::name() != "native" || !allocator::get()->initialized()) return;
  static std::once_flag attached;
  std::call_once(attached, allocator::attachAllocatorTraceTracker, [](const auto& event) {
    if (event.action_ != event.FREE_COMPLETED) return;
    const Extent bytes(reinterpret_cast<void*>(event.addr_), event.size_);
    noteFree(bytes, streamOf(event.stream_, event.device_));
  });
}

class TorchObserver : public RaceObserver {
 public:
  std::shared_ptr<const Origin> origin() override {
    followFrees();
    auto origin = std::make_shared<CallOrigin>();
    origin->traceback = torch::CapturedTraceback::gather(runsPython(), false, false);
    origin->backwardPass = backwardPass();
    return origin;
  }

  Poller poller() override {
    if (isInAtenOperator()) return Poller::kAllocator;
    if (!runsPython() || isInCollective() || isInWaitForWork) return Poller::kBystander;
    thread_local const bool isPrograms = python.isProgramsThread();
    return isPrograms ? Poller::kProgram : Poller::kBystander;
  }

  // A barrier's `wait()` is a sync of the host, which nccl2 leaves out in the same way.
  bool mayBeAwaitedUnseen(bool onNcclStream) override {
    if (calledOperator() == "c10d::barrier") return true;
    return onNcclStream && python.isTorchsOwnCallOnNccl2();
  }

  const void* currentStream(int device) override {
    return c10::cuda::getCurrentCUDAStream(device).stream();
  }

  void report(const Race& race) override {
    const SymbolizedAccess first(race.first), second(race.second);
    python.report(&first.access, &second.access, race.memory);
  }

  Callbacks python{};

 private:
  // Autograd's thread has no line of the user's, so Python notes once where the pass was started.
  int backwardPass() const {
    thread_local int lastTask = -1, number = -1;
    const int task = torch::autograd::get_current_graph_task_id();
    if (task == -1) return -1;
    if (std::exchange(lastTask, task) != task) number = python.numberBackwardPass();
    return number;
  }
};

}  // namespace

// These go around a `wait()` on a Work of nccl2. See Note [nccl2's waits] in races/detector.h.
EXPORTED void enterWaitForWork() { isInWaitForWork = true; }

EXPORTED void leaveWaitForWork(bool byHost) {
  isInWaitForWork = false;
  noteWaitForWork(byHost);
}

// Null ends the watch.
EXPORTED void reportRacesTo(const Callbacks* callbacks) {
  if (!callbacks) return watchForRaces(nullptr);
  static std::once_flag following;
  std::call_once(following, followOperators);
  auto& observer = immortal<TorchObserver>();
  observer.python = *callbacks;
  watchForRaces(&observer);
}

}  // namespace vgpu
