// Streams are queues of steps. All device work, from a memset to a collective, is such a step.
//
// A step at the head of an idle stream is tried at once, on the caller's thread. If it cannot
// finish, say an all-reduce whose peers are late, it stays there. The host then runs ahead, later
// steps queue behind it, and the device's thread takes them up when there is news.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "device/cards.h"

namespace vgpu {

struct Step {
  const char* name;
  // Never blocks. It is called again after each announcement, until it returns true. If it throws,
  // the device fails.
  std::function<bool()> advance;
};

struct Stream;
struct Mark;

// For each stream, how many of its steps are certain to have ended. It is cheap to copy.
class Clock {
 public:
  uint64_t of(const Stream* stream) const;
  void advanceTo(const Mark& mark);

 private:
  using Positions = std::map<const Stream*, uint64_t>;
  std::shared_ptr<const Positions> positions_;
};

// A point in a stream: all that had been queued there when it was taken.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
  Clock after = {};  // What its stream had been told to wait for by then.

  bool reached() const;
};

// A `blocking` stream takes turns with its device's default stream. Streams are never freed.
Stream& createStream(int device, int priority, bool blocking);

// Takes a cudaStream_t, whose special values mean the device's default stream.
Stream& streamOf(void* handle, int device = currentDevice());
bool isDefault(const Stream& stream);
int priorityOf(const Stream& stream);

// The only way onto a stream. Blocks while the stream's queue is full. Returns the step's end.
Mark enqueue(Stream& stream, Step step);

// Runs beside all streams, and no sync waits for it.
void runInBackground(Step step);

Mark markOf(Stream& stream);

// The only ways to order one stream, or the host, after another.
void orderAfter(Stream& stream, Mark mark);
void synchronize(Mark mark);
void synchronizeDevice(int device);

// Blocks the host where CUDA does so without promising to. A program must not rely on such a wait,
// so the race detector is not told of it.
void stallUntil(const Mark& mark);

}  // namespace vgpu
