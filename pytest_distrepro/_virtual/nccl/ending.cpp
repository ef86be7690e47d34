// Ending communicators.
//
// NCCL gives each communicator a proxy thread, to which the peers on the same host connect when
// they map its buffers. A rank closes its connections to the other proxies when it finalizes,
// revokes or aborts the communicator, or when its process ends. ncclCommDestroy joins the rank's
// own proxy, which lives for as long as any peer is connected to it. So destroying waits for peers.
#include "device/cards.h"
#include "device/progress.h"
#include "nccl/communicator.h"
#include "nccl/log.h"
#include "races/detector.h"

namespace vgpu {
namespace {

// NCCL frees the communicators of one process together, so those never wait for each other.
std::vector<int> peersOfProxy(Communicator& comm) {
  std::vector<int> peers;
  if (isForkedChild()) return peers;
  for (int peer : comm.connectedPeers()) {
    const bool isOtherProcess = comm.members[peer].address != ownAddress();
    if (isOtherProcess && comm.sharesHostWith(peer)) peers.push_back(peer);
  }
  return peers;
}

void closeConnections(Communicator& comm) {
  if (comm.closed.exchange(true)) return;
  for (int peer : peersOfProxy(comm)) comm.send(peer, Lane::kClosed, share(""));
}

void waitForPeerToClose(Communicator& comm, int peer) {
  const Address address = comm.members[peer].address;
  const Route closed = comm.route(peer, comm.rank, Lane::kClosed);
  waitUntil([&] { return comm.aborted || take(closed) || hasEnded(address); });
}

}  // namespace

extern "C" {

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  Communicator& comm = Communicator::of(handle);
  comm.aborted = true;
  announce();
  closeConnections(comm);
  return ncclSuccess;
}

// Unlike an abort, it leaves a communicator that can still be split or shrunk.
ncclResult_t ncclCommRevoke(ncclComm_t handle, int) {
  if (!handle) return ncclSuccess;
  Communicator& comm = Communicator::of(handle);
  if (comm.closed || comm.revoked.exchange(true)) {
    return complain(ncclInvalidArgument, "The communicator has been finalized or revoked");
  }
  comm.cancelPendingCalls();
  closeConnections(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  Communicator& comm = Communicator::of(handle);
  waitUntil([&] { return comm.aborted || (!comm.callsInProgress && comm.lastLaunch.reached()); });
  noteWait(comm.lastLaunch);
  closeConnections(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  ncclCommFinalize(handle);
  Communicator& comm = Communicator::of(handle);
  if (comm.revoked) return ncclSuccess;  // Revoking has already stopped the proxy.
  for (int peer : peersOfProxy(comm)) waitForPeerToClose(comm, peer);
  return ncclSuccess;
}

}  // extern "C"
}  // namespace vgpu
