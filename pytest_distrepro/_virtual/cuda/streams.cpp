// The runtime's streams and events.
#include "device/streams.h"

#include <chrono>
#include <memory>
#include <mutex>

#include "cuda/status.h"
#include "device/cards.h"
#include "device/dry_run.h"
#include "races/detector.h"

struct CUevent_st {
  using Clock = std::chrono::steady_clock;

  // Recording again replaces it, and those who already wait keep the old one.
  struct Recording {
    vgpu::Mark mark;
    std::shared_ptr<Clock::time_point> time;
    bool anyPollIsAWait = false;  // See Note [nccl2's waits] in races/detector.h.
  };

  Recording latest() {
    std::lock_guard held(lock);
    return recording;
  }

  bool timed = false;
  std::mutex lock;
  Recording recording;
};

namespace vgpu {
namespace {

cudaError_t waitFor(Mark mark) {
  DryRun::stopIfActive();
  synchronize(mark);
  return deviceStatus();
}

// A failed kernel is not reported here. torch's watchdog and allocators poll, and would abort the
// process before the program's own thread could raise the error at its next launch or sync.
cudaError_t query(Mark mark) {
  if (!mark.reached()) return cudaErrorNotReady;
  notePoll(mark);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  REQUIRE_DRIVER();
  DryRun::stopIfActive();
  synchronizeDevice(currentDevice());
  return deviceStatus();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  REQUIRE_DRIVER();
  const bool blocking = !(flags & cudaStreamNonBlocking);
  *stream = reinterpret_cast<cudaStream_t>(&createStream(currentDevice(), priority, blocking));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  REQUIRE_DRIVER();
  *priority = priorityOf(streamOf(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  REQUIRE_DRIVER();
  return waitFor(markOf(streamOf(stream)));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  REQUIRE_DRIVER();
  return query(markOf(streamOf(stream)));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  REQUIRE_DRIVER();
  orderAfter(streamOf(stream), event->latest().mark);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  REQUIRE_DRIVER();
  enqueue(streamOf(stream), {"a host function", [=] {
                               function(data);
                               return true;
                             }});
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  REQUIRE_DRIVER();
  *event = new CUevent_st;
  (*event)->timed = !(flags & cudaEventDisableTiming);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  REQUIRE_DRIVER();
  Stream& stream = streamOf(handle);
  std::shared_ptr<CUevent_st::Clock::time_point> time;
  if (event->timed) {
    time = std::make_shared<CUevent_st::Clock::time_point>();
    enqueue(stream, {"a timed event", [time] {
                       *time = CUevent_st::Clock::now();
                       return true;
                     }});
  }
  std::lock_guard held(event->lock);
  event->recording = {markOf(stream), time, endsCallThatIsAwaitedUnseen(stream)};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  REQUIRE_DRIVER();
  const auto recording = event->latest();
  const cudaError_t answer = query(recording.mark);
  if (answer == cudaSuccess && recording.anyPollIsAWait) noteWait(recording.mark);
  return answer;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  REQUIRE_DRIVER();
  return waitFor(event->latest().mark);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto from = start->latest();
  const auto to = end->latest();
  if (!from.time || !to.time) return report(cudaErrorInvalidResourceHandle);
  if (!from.mark.reached() || !to.mark.reached()) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*to.time - *from.time).count();
  return cudaSuccess;  // As in `query`: torch's watchdog times the collectives that have ended.
}

}  // extern "C"
}  // namespace vgpu
