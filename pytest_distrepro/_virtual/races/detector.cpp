#include "races/detector.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <tuple>

#include "device/cards.h"
#include "device/memory.h"
#include "device/progress.h"
#include "races/history.h"

namespace vgpu {
namespace {

struct Detector {
  // The observer is never called under this lock. It may need Python's, which a thread that waits
  // for this one may hold. torch's allocator holds its own lock when it reports a free.
  std::mutex lock;
  std::map<const Stream*, History> histories;
  Clock awaited;                               // What the program knows to have ended.
  Clock reusable;                              // What torch knows, when it frees memory.
  std::map<const Stream*, int> ncclStreams;    // The process groups' own, each with its device.
  std::map<const Stream*, Mark> foundReached;  // On each of those, the last point that torch has.
  std::map<uint64_t, std::shared_ptr<Mark>> awaitedReplies;  // By peer.
  uint64_t uses = 0;
};

std::atomic<RaceObserver*> appointedRaceObserver{nullptr};

Detector& detector() { return immortal<Detector>(); }

// From such a call until torch records its end event, which is the next one on this stream.
thread_local const Stream* streamOfCallAwaitedUnseen = nullptr;

// A forked child may have inherited the lock.
RaceObserver* currentRaceObserver() {
  return isForkedChild() ? nullptr : appointedRaceObserver.load();
}

Runner runnerOf(const Stream* stream) {
  if (!stream) return Runner::kHost;
  if (detector().ncclStreams.contains(stream)) return Runner::kNcclStream;
  return isDefault(*stream) ? Runner::kDefaultStream : Runner::kSideStream;
}

bool isAbandonedPinned(const Access& access, const Origin& origin) {
  const auto block = blockAt(reinterpret_cast<void*>(access.bytes.start));
  return block && block->kind == Block::kPinned && !origin.pinnedTensorLives();
}

// Of the races that one use has, the easiest to understand: with the last write of the same tensor.
struct Clearest {
  std::optional<Race> race;
  std::tuple<bool, uint64_t, bool> clarity;
};

// How many steps of another stream are certain to end before the step that ends at `end`.
uint64_t orderedBefore(const Mark& end, const Stream* stream) {
  return std::max(end.after.of(stream), detector().awaited.of(stream));
}

bool followsReply(const Mark& end, const History::Entry& send) {
  if (!send.reply || !send.reply->stream) return false;
  const Mark& reply = *send.reply;
  if (reply.stream == end.stream) return reply.position < end.position;
  return reply.position <= orderedBefore(end, reply.stream);
}

// Returns the mark that the reply to this use will get, if it is a send.
std::shared_ptr<const Mark> followReplies(const Mark& end, const Use& use) {
  auto& replies = detector().awaitedReplies;
  if (const auto awaited = replies.extract(use.receivesFrom)) *awaited.mapped() = end;
  if (!use.sendsTo) return nullptr;
  std::shared_ptr<Mark>& reply = replies[use.sendsTo];
  if (!reply) reply = std::make_shared<Mark>();
  return reply;
}

void search(const Stream* stream, History& history, const Mark& end, const Use& use,
            Clearest& found) {
  const uint64_t ordered = orderedBefore(end, stream);
  if (history.lastPosition() <= ordered) return;
  for (const Access& access : use.accesses) {
    history.sift(access.bytes, [&](const Access& earlier, History::Entry& entry) {
      if (entry.position <= ordered || !(access.writes || earlier.writes)) return true;
      if (followsReply(end, entry)) return true;
      if (isAbandonedPinned(earlier, *entry.origin)) return false;
      const std::tuple clarity(entry.memory == Memory::kSameTensor, entry.serial, earlier.writes);
      if (clarity > found.clarity && earlier.meets(access)) {
        found.clarity = clarity;
        found.race = {{entry.origin, runnerOf(stream), earlier.writes},
                      {use.origin, runnerOf(end.stream), access.writes},
                      entry.memory};
      }
      return true;
    });
  }
}

std::optional<Race> checkAndAdd(const Mark& end, const Use& use) {
  std::lock_guard held(detector().lock);
  Clearest found;
  for (auto& [stream, history] : detector().histories) {
    if (stream != end.stream) search(stream, history, end, use, found);
  }
  if (!end.stream) return found.race;  // All that is queued later comes after the host's access.
  const History::Entry entry{end.position, ++detector().uses, use.origin, followReplies(end, use)};
  for (const Access& access : use.accesses) detector().histories[end.stream].add(access, entry);
  return found.race;
}

}  // namespace

bool Access::meets(const Access& other) const {
  if (!bytes.overlaps(other.bytes)) return false;
  if (!isIndexed) return !other.isIndexed || other.meets(*this);
  if (!picked) return !other.isIndexed && other.bytes.covers(bytes);
  return std::ranges::any_of(*picked,
                             [&](const Extent& part) { return other.meets({part, writes}); });
}

void watchForRaces(RaceObserver* observer) {
  appointedRaceObserver = observer;
  if (isForkedChild()) return;
  std::lock_guard held(detector().lock);
  detector().histories.clear();
}

bool isWatched() { return currentRaceObserver() != nullptr; }

Use useOf(std::vector<Access> accesses) {
  std::erase_if(accesses, [](const Access& access) { return access.bytes.run == 0; });
  RaceObserver* observer = currentRaceObserver();
  if (!observer || accesses.empty()) return {};
  return {observer->origin(), std::move(accesses)};
}

void noteUse(const Mark& end, const Use& use) {
  RaceObserver* observer = currentRaceObserver();
  if (!observer || !use.origin) return;
  if (const auto race = checkAndAdd(end, use)) observer->report(*race);
}

void noteHostUse(const Use& use) { noteUse({}, use); }

void noteWait(const Mark& mark) {
  if (!isWatched()) return;
  std::lock_guard held(detector().lock);
  Clock& awaited = detector().awaited;
  awaited.advanceTo(mark);
  std::erase_if(detector().histories, [&](const auto& each) {
    return each.second.lastPosition() <= awaited.of(each.first);
  });
}

void notePoll(const Mark& mark) {
  RaceObserver* observer = currentRaceObserver();
  if (!observer) return;
  const Poller poller = observer->poller();
  if (poller == Poller::kProgram) return noteWait(mark);
  std::lock_guard held(detector().lock);
  const bool onNcclStream = detector().ncclStreams.contains(mark.stream);
  // The watchdog holds the tensors of an asynchronous collective until it sees the end.
  if (poller == Poller::kAllocator || onNcclStream) detector().reusable.advanceTo(mark);
  if (!onNcclStream) return;
  Mark& last = detector().foundReached[mark.stream];
  if (mark.position >= last.position) last = mark;
}

bool endsCallThatIsAwaitedUnseen(const Stream& stream) {
  if (streamOfCallAwaitedUnseen != &stream) return false;
  streamOfCallAwaitedUnseen = nullptr;
  return true;
}

void noteWaitForWork(bool byHost) {
  RaceObserver* observer = currentRaceObserver();
  if (!observer) return;
  std::vector<std::pair<int, Mark>> reached;
  {
    std::lock_guard held(detector().lock);
    for (const auto& [stream, mark] : detector().foundReached) {
      reached.emplace_back(detector().ncclStreams.at(stream), mark);
    }
  }
  for (const auto& [device, mark] : reached) {
    if (byHost) {
      noteWait(mark);
    } else {
      orderAfter(streamOf(const_cast<void*>(observer->currentStream(device)), device), mark);
    }
  }
}

void noteFree(const Extent& bytes, const Stream& home) {
  if (!isWatched()) return;
  std::lock_guard held(detector().lock);
  for (auto& [stream, history] : detector().histories) {
    const uint64_t ended = std::max(detector().awaited.of(stream), detector().reusable.of(stream));
    const Memory freed = stream == &home ? Memory::kReused : Memory::kFreedEarly;
    history.sift(bytes, [&](const Access&, History::Entry& entry) {
      if (entry.memory == Memory::kSameTensor) entry.memory = freed;
      return entry.position > ended;
    });
  }
}

void noteNcclCall(void* handle, int device) {
  RaceObserver* observer = currentRaceObserver();
  if (!observer) return;
  const Stream& stream = streamOf(handle, device);
  const bool onNcclStream = observer->currentStream(device) != handle;
  streamOfCallAwaitedUnseen = observer->mayBeAwaitedUnseen(onNcclStream) ? &stream : nullptr;
  if (!onNcclStream) return;
  std::lock_guard held(detector().lock);
  detector().ncclStreams.emplace(&stream, device);
}

}  // namespace vgpu
