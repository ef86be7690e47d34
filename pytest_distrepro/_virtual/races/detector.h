// Finds two accesses to the same bytes, one a write, that nothing orders.
//
//   default stream:  1 copy_(bucket)
//   side stream:     1 all_reduce(bucket)
//
// The all-reduce is checked as it is queued. The default stream's history has a write of its bytes
// at position 1. The side stream's clock would say "after 1 of the default stream" if it had waited
// for that, and the host's would if the host had. Neither does, so it is a race, whichever of the
// two happens to run first.
//
// The host also learns by polling, which succeeds or not by luck. A poll of the program's own
// orders what follows it. One by torch's allocators or its watchdog only lets memory be reused.
//
// Note [nccl2's waits]. nccl2 polls its calls in its watchdog, in every later call and in `wait()`.
// Once it has found a call finished, `wait()` and `is_completed()` make no CUDA call at all, so the
// order that the program relies on would be lost. races.py therefore tells of each, and the current
// stream, or the host, then comes after all the calls that torch has found finished. Nothing tells
// of a wait that torch makes from C++, as in DDP. So a call of torch's own counts as waited for
// once any poll finds it finished.
//
// A send can also be ordered by way of its peer, which receives it and then replies. What the peer
// did is not known here, so the next receive from that peer is taken for the reply.
#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "device/streams.h"
#include "races/extent.h"

namespace vgpu {

struct Access {
  Extent bytes;
  bool writes;

  // An access through indices touches only a part of its bytes. `picked` is that part, or null if
  // the indices were still to be computed. It plays no part in the order of accesses.
  bool isIndexed = false;
  std::shared_ptr<const std::vector<Extent>> picked = nullptr;

  // Whether the two are certain to share a byte.
  bool meets(const Access& other) const;

  bool operator<(const Access& other) const {
    return std::tie(bytes, writes, isIndexed) <
           std::tie(other.bytes, other.writes, other.isIndexed);
  }
};

inline Access reading(const void* start, size_t size) { return {{start, size}, false}; }
inline Access writing(const void* start, size_t size) { return {{start, size}, true}; }

// The operator and the line that a use comes from.
struct Origin {
  virtual ~Origin() = default;

  // Once a pinned tensor is gone, its allocator sees to it that the copy ends before any reuse.
  virtual bool pinnedTensorLives() const = 0;
};

// What one kernel, copy or collective touches. It has no origin while nobody watches.
struct Use {
  std::shared_ptr<const Origin> origin;
  std::vector<Access> accesses;

  // For a transfer, the address of the peer's process.
  uint64_t sendsTo = 0;
  uint64_t receivesFrom = 0;
};

// These two are numbered as in races.py.
enum class Runner { kHost, kDefaultStream, kSideStream, kNcclStream };
enum class Memory {
  kSameTensor,
  kReused,      // The first tensor was freed, and used on the stream that it came from.
  kFreedEarly,  // It was used on another, and the allocator was not told.
};

struct Race {
  struct Side {
    std::shared_ptr<const Origin> origin;
    Runner runner;
    bool writes;
  };

  Side first, second;
  Memory memory;
};

enum class Poller { kProgram, kAllocator, kBystander };

// What only torch and Python know. It is called with no lock held.
class RaceObserver {
 public:
  virtual ~RaceObserver() = default;
  virtual std::shared_ptr<const Origin> origin() = 0;
  virtual Poller poller() = 0;
  // Whether the end of the NCCL call under way may be waited for unseen. See Note [nccl2's waits].
  virtual bool mayBeAwaitedUnseen(bool onNcclStream) = 0;
  virtual const void* currentStream(int device) = 0;
  virtual void report(const Race& race) = 0;
};

// Null ends the watch.
void watchForRaces(RaceObserver* observer);
bool isWatched();

// Of the call under way on this thread.
Use useOf(std::vector<Access> accesses);

// `end` is the point just after the step that makes the use.
void noteUse(const Mark& end, const Use& use);
void noteHostUse(const Use& use);

// The host has waited for this point, or found it reached.
void noteWait(const Mark& mark);
void notePoll(const Mark& mark);

// These two serve Note [nccl2's waits]. The first is asked as an event is recorded, and says
// whether any poll that finds the event reached counts as a wait. The second is told of a wait.
bool endsCallThatIsAwaitedUnseen(const Stream& stream);
void noteWaitForWork(bool byHost);

// torch's allocator may now hand out these bytes again, for use on `home`.
void noteFree(const Extent& bytes, const Stream& home);

// NCCL was given this stream. If it is not the caller's current one, it is a process group's own.
void noteNcclCall(void* handle, int device);

}  // namespace vgpu
