#include "nccl/group.h"

#include <algorithm>
#include <list>

#include "device/faults.h"
#include "device/progress.h"
#include "nccl/log.h"

namespace vgpu {
namespace {

// Tells a call whether its communicator has been aborted, or its calls cancelled, since it began.
class Cancellation {
 public:
  explicit Cancellation(const Communicator& comm) : comm_(&comm), before_(comm.cancellations) {}
  bool happened() const { return comm_->aborted || comm_->cancellations != before_; }

 private:
  const Communicator* comm_;
  uint64_t before_;
};

// One communicator's share of a group.
struct Launch {
  Communicator* comm;
  Cancellation cancellation;
  std::list<Task> setup;
  std::vector<Stream*> streams;
  std::map<Track, std::list<Task>> tracks;
  std::vector<Use> uses;
};

thread_local int groupDepth = 0;
thread_local std::list<Launch> openGroup;

Launch& launchOf(Communicator& comm) {
  for (Launch& launch : openGroup) {
    if (launch.comm == &comm) return launch;
  }
  return openGroup.emplace_back(Launch{&comm, Cancellation(comm), {}, {}, {}, {}});
}

Task handshake(Communicator& comm, int peer, Lane mine, Lane theirs) {
  comm.send(peer, mine, share(""));
  co_await comm.receive(peer, theirs);
}

bool advanceSetup(Launch& launch) {
  Communicator& comm = *launch.comm;
  if (deviceFailure()) comm.fail(ncclUnhandledCudaError, deviceFailure());
  if (launch.cancellation.happened() || comm.error != ncclSuccess) return true;
  try {
    launch.setup.remove_if([](Task& task) { return task.advance(); });
  } catch (const std::exception& error) {
    comm.fail(ncclSystemError, error.what());
  }
  return launch.setup.empty();
}

bool advanceTracks(std::map<Track, std::list<Task>>& tracks) {
  bool done = true;
  for (auto& [_, parts] : tracks) {
    while (!parts.empty() && parts.front().advance()) parts.pop_front();
    done &= parts.empty();
  }
  return done;
}

// The kernel runs after the communicator's last one, and holds up every stream that a part has
// named. The order matters for the race detector too: the waits come first, so that the kernel's
// mark has them, and the uses are noted before any other stream is ordered after it.
void enqueueKernel(Launch& launch) {
  Communicator& comm = *launch.comm;
  Stream& first = *launch.streams.front();
  orderAfter(first, comm.lastLaunch);
  for (Stream* stream : launch.streams) orderAfter(first, markOf(*stream));
  auto kernel = [cancellation = launch.cancellation, tracks = std::move(launch.tracks)]() mutable {
    return cancellation.happened() || advanceTracks(tracks);
  };
  enqueue(first, {"an NCCL kernel", std::move(kernel)});
  comm.lastLaunch = markOf(first);
  for (const Use& use : launch.uses) noteUse(comm.lastLaunch, use);
  for (Stream* stream : launch.streams) orderAfter(*stream, comm.lastLaunch);
}

// The set-up of all communicators advances together, and no kernel is launched before it has ended.
// One after the other, two ranks that name the communicators in different orders would deadlock,
// which is just what a group promises to prevent.
ncclResult_t runGroup(std::list<Launch>& group) {
  waitUntil([&] {
    bool done = true;
    for (Launch& launch : group) done &= advanceSetup(launch);
    return done;
  });
  for (Launch& launch : group) {
    if (launch.comm->error != ncclSuccess) return launch.comm->error;
    if (launch.cancellation.happened())
      return complain(ncclInternalError, "The communicator was aborted");
  }
  for (Launch& launch : group) {
    if (!launch.streams.empty()) enqueueKernel(launch);
  }
  for (Launch& launch : group) {
    if (launchesBlock() && !launch.streams.empty()) stallUntil(launch.comm->lastLaunch);
  }
  return ncclSuccess;
}

// The caller learns the outcome from ncclCommGetAsyncError.
ncclResult_t runGroupOnThread(std::list<Launch> group) {
  for (Launch& launch : group) launch.comm->callsInProgress++;
  startThread("virtual_setup", [group]() mutable {
    runGroup(group);
    for (Launch& launch : group) launch.comm->callsInProgress--;
    announce();
  });
  return ncclInProgress;
}

}  // namespace

ncclResult_t checkUsable(const Communicator& comm) {
  if (comm.revoked) return complain(ncclInvalidUsage, "The communicator was revoked");
  return comm.checkReady();
}

void addSetup(Communicator& comm, Task task) { launchOf(comm).setup.push_back(std::move(task)); }

void addHandshake(Communicator& comm, int peer, Lane mine, Lane theirs) {
  if (peer == comm.rank || !comm.addConnection(peer, mine)) return;
  addSetup(comm, handshake(comm, peer, mine, theirs));
}

void addPart(Communicator& comm, cudaStream_t handle, Track track, Task task,
             std::vector<Access> accesses) {
  Launch& launch = launchOf(comm);
  Stream* stream = &streamOf(handle, comm.device);
  if (!std::ranges::count(launch.streams, stream)) launch.streams.push_back(stream);
  launch.tracks[track].push_back(std::move(task));
  Use& use = launch.uses.emplace_back(useOf(std::move(accesses)));
  if (track.kind == Track::kSends) use.sendsTo = comm.members[track.peer].address;
  if (track.kind == Track::kReceives) use.receivesFrom = comm.members[track.peer].address;
  noteNcclCall(handle, comm.device);
}

ncclResult_t submit() {
  if (groupDepth > 0) return ncclSuccess;
  std::list<Launch> group = std::exchange(openGroup, {});
  const auto mustNotWait = [](Launch& each) { return !each.comm->blocking && !each.setup.empty(); };
  if (std::ranges::any_of(group, mustNotWait)) return runGroupOnThread(std::move(group));
  return runGroup(group);
}

extern "C" {

ncclResult_t ncclGroupStart() {
  groupDepth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (groupDepth == 0) return complain(ncclInvalidUsage, "ncclGroupEnd: not in a group call.");
  groupDepth--;
  return submit();
}

}  // extern "C"
}  // namespace vgpu
