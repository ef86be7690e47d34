// Every call joins this thread's group, which outside ncclGroupStart and End holds just that call.
// At its end the host waits for all its set-up, and then launches one kernel per communicator.
#pragma once

#include "nccl/communicator.h"
#include "races/detector.h"

namespace vgpu {

// Parts on one track run in order, and tracks side by side.
struct Track {
  enum { kCollectives, kSends, kReceives } kind;
  int peer = 0;

  auto operator<=>(const Track&) const = default;
};

// Returns the error with which NCCL refuses a collective or a transfer on this communicator.
ncclResult_t checkUsable(const Communicator& comm);

void addSetup(Communicator& comm, Task task);

// The first time only: tells the peer on the lane `mine`, and waits to hear on `theirs`.
void addHandshake(Communicator& comm, int peer, Lane mine, Lane theirs);

void addPart(Communicator& comm, cudaStream_t stream, Track track, Task task,
             std::vector<Access> accesses);

// Ends a call. Inside a group it does nothing yet.
ncclResult_t submit();

}  // namespace vgpu
