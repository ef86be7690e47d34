#include "device/streams.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "device/cards.h"
#include "device/faults.h"
#include "device/progress.h"
#include "races/detector.h"

namespace vgpu {

struct Stream {
  struct Entry {
    Step step;
    bool marked = false;  // Someone may be waiting for its end.
  };

  int device = -1;
  int priority = 0;
  bool isDefault = false;
  Clock after;
  std::deque<Entry> queue;  // A step stays at the head while it runs.
  bool running = false;
  std::atomic<uint64_t> finished{0};
};

namespace {

// Cards hold about 1,000 launches. Ours also counts waits, and must not be the first to fill.
constexpr size_t kQueueDepth = 4096;

struct Scheduler {
  // It guards these containers and every stream's queue and clock. It is released while a step
  // runs, because a step may be slow, and may call back into this file.
  std::mutex lock;
  std::vector<Stream*> all;
  std::map<int, Stream*> defaults;
  std::set<Stream*> blocking;
  std::set<Stream*> backlog;  // Those that the device's thread looks after.
  std::once_flag threadStarted;
  std::mutex threadAtWork;  // It is taken before `lock`. Only the process's exit waits for it.
  std::atomic<bool> exiting{false};
};

using Held = std::unique_lock<std::mutex>;

Scheduler& scheduler() { return immortal<Scheduler>(); }

bool attempt(Step& step) {
  if (deviceFailure() || scheduler().exiting) return true;
  try {
    return step.advance();
  } catch (const std::exception& error) {
    failDevice(std::string(step.name) + " failed on a virtual GPU: " + error.what());
    return true;
  }
}

// Tries the step at the head, and returns whether it has finished. `running` keeps a second thread
// from trying it too while the lock is released. Appending to a deque leaves `head` valid.
bool runHead(Stream& stream, Held& held) {
  if (stream.running || stream.queue.empty()) return false;
  Stream::Entry& head = stream.queue.front();
  stream.running = true;
  held.unlock();
  const bool done = attempt(head.step);
  if (done) head.step.advance = nullptr;  // What it holds is freed outside the lock.
  held.lock();
  stream.running = false;
  if (!done) return false;
  stream.finished++;  // It comes before the announcement, or a waiter would miss the end.
  if (head.marked) announce();
  stream.queue.pop_front();
  return true;
}

void workOffBacklog() {
  std::lock_guard atWork(scheduler().threadAtWork);
  Held held(scheduler().lock);
  for (Stream* stream : std::set(scheduler().backlog)) {
    while (runHead(*stream, held)) {
    }
    if (stream->queue.empty()) scheduler().backlog.erase(stream);
  }
}

// A CPU kernel must not still be running when torch's statics are destroyed.
void stopAtExit() {
  if (isForkedChild()) return;
  scheduler().exiting = true;
  announce();
  std::lock_guard idle(scheduler().threadAtWork);
}

void handToDeviceThread(Stream& stream) {
  scheduler().backlog.insert(&stream);
  std::call_once(scheduler().threadStarted, [] {
    std::atexit(stopAtExit);
    startThread("virtual_gpu", [] {
      waitUntil([] {
        workOffBacklog();
        return false;
      });
    });
  });
  announce();
}

Mark endOf(Stream& stream) {
  return {&stream, stream.finished + stream.queue.size(), stream.after};
}

Mark append(Stream& stream, Step step) {
  Held held(scheduler().lock);
  stream.queue.push_back({std::move(step)});
  const Mark end = endOf(stream);
  if (stream.queue.size() == 1) {
    runHead(stream, held);
    // The hand-over announces, so news that came while the step was tried here is not lost.
    if (!stream.queue.empty()) handToDeviceThread(stream);
  } else if (stream.queue.size() > kQueueDepth) {
    stream.queue.front().marked = true;
    const Mark room{&stream, stream.finished + 1};
    held.unlock();
    stallUntil(room);
  }
  return end;
}

// CUDA's legacy rule: the default stream and the blocking streams wait for each other.
std::vector<Stream*> takesTurnsWith(Stream& stream) {
  Held held(scheduler().lock);
  std::vector<Stream*> others;
  for (Stream* blocking : scheduler().blocking) {
    Stream* standard = scheduler().defaults[blocking->device];
    if (&stream == standard) others.push_back(blocking);
    if (&stream == blocking && standard) others.push_back(standard);
  }
  return others;
}

Stream* addStream(int device, int priority) {
  createContext(device);
  auto* stream = new Stream;
  stream->device = device;
  stream->priority = priority;
  scheduler().all.push_back(stream);
  return stream;
}

}  // namespace

uint64_t Clock::of(const Stream* stream) const {
  if (!positions_) return 0;
  const auto found = positions_->find(stream);
  return found == positions_->end() ? 0 : found->second;
}

void Clock::advanceTo(const Mark& mark) {
  std::shared_ptr<Positions> advanced;
  const auto raise = [&](const Stream* stream, uint64_t position) {
    if (position <= of(stream)) return;
    if (!advanced) advanced = std::make_shared<Positions>(positions_ ? *positions_ : Positions());
    (*advanced)[stream] = std::max((*advanced)[stream], position);
  };
  raise(mark.stream, mark.position);
  if (mark.after.positions_) {
    for (const auto& [stream, position] : *mark.after.positions_) raise(stream, position);
  }
  if (advanced) positions_ = std::move(advanced);
}

bool Mark::reached() const { return !stream || stream->finished >= position; }

Stream& createStream(int device, int priority, bool blocking) {
  Held held(scheduler().lock);
  Stream* stream = addStream(device, priority);
  if (blocking) scheduler().blocking.insert(stream);
  return *stream;
}

Stream& streamOf(void* handle, int device) {
  constexpr uintptr_t kLastSpecialHandle = 2;  // Null, cudaStreamLegacy and cudaStreamPerThread.
  if (reinterpret_cast<uintptr_t>(handle) > kLastSpecialHandle) {
    return *static_cast<Stream*>(handle);
  }
  Held held(scheduler().lock);
  Stream*& standard = scheduler().defaults[device];
  if (!standard) {
    standard = addStream(device, 0);
    standard->isDefault = true;
  }
  return *standard;
}

bool isDefault(const Stream& stream) { return stream.isDefault; }

int priorityOf(const Stream& stream) { return stream.priority; }

Mark enqueue(Stream& stream, Step step) {
  for (Stream* other : takesTurnsWith(stream)) orderAfter(stream, markOf(*other));
  return append(stream, std::move(step));
}

void runInBackground(Step step) { append(*new Stream, std::move(step)); }

Mark markOf(Stream& stream) {
  Held held(scheduler().lock);
  if (!stream.queue.empty()) stream.queue.back().marked = true;
  return endOf(stream);
}

void orderAfter(Stream& stream, Mark mark) {
  if (mark.stream == &stream) return;
  if (!mark.reached()) {
    append(stream, {"a wait for another stream", [mark] { return mark.reached(); }});
  }
  Held held(scheduler().lock);
  stream.after.advanceTo(mark);
}

void stallUntil(const Mark& mark) {
  waitUntil([&] { return mark.reached(); });
}

void synchronize(Mark mark) {
  stallUntil(mark);
  noteWait(mark);
}

void synchronizeDevice(int device) {
  Held held(scheduler().lock);
  const std::vector<Stream*> streams = scheduler().all;
  held.unlock();
  std::vector<Mark> ends;
  for (Stream* stream : streams) {
    if (stream->device == device) ends.push_back(markOf(*stream));
  }
  for (Mark end : ends) synchronize(end);
}

}  // namespace vgpu
