#include "nccl/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "device/progress.h"
#include "nccl/log.h"

namespace vgpu {
namespace {

// A route has the buffer of one of NCCL's channels over PCIe or a network. That is the smallest of
// any link, so a program that relies on NVLink's larger one hangs here as it would on those.
constexpr size_t kSlots = 8;
constexpr size_t kPciSlotSize = 128 << 10;
constexpr size_t kLargestSlotSize = 512 << 10;  // This is also NVLink's.

size_t slotSizeOf(Lane lane) {
  if (lane != Lane::kTransfer) return kPciSlotSize;
  const size_t chosen = std::strtoull(setting("NCCL_P2P_PCI_CHUNKSIZE").c_str(), nullptr, 0);
  return chosen ? std::min(chosen, kLargestSlotSize) : kPciSlotSize;
}

bool isBetweenKernels(Lane lane) { return lane >= Lane::kTransfer; }

Lane receiptsOf(Lane lane) {
  return lane == Lane::kTransfer ? Lane::kTransferReceipt : Lane::kCollectiveReceipt;
}

// The others may be waiting for this rank, which now waits for ever.
void reportLoss(Communicator& comm, int lost) {
  const std::string reason = "Connection closed by remote peer: the process of rank " +
                             std::to_string(lost) + " of this communicator has ended";
  if (!comm.fail(ncclRemoteError, reason)) return;
  for (int peer = 0; peer < comm.size(); peer++) comm.send(peer, Lane::kLoss, share(pack(lost)));
}

}  // namespace

bool Arrival::advance() {
  // Asked first, because a message may arrive just before either.
  const bool ended = hasEnded(comm_.members[peer_].address);
  const auto loss = take(comm_.route(peer_, comm_.rank, Lane::kLoss));
  const auto noteLoss = [&](int lost) {
    if (!isBetweenKernels(lane_) || !comm_.sharesHostWith(lost)) reportLoss(comm_, lost);
  };
  if (loss) noteLoss(unpack<int>(*loss));
  if (auto message = take(comm_.route(peer_, comm_.rank, lane_))) {
    message_ = std::move(*message);
    return true;
  }
  if (ended) noteLoss(peer_);
  return false;
}

void Communicator::send(int peer, Lane lane, Payload payload) {
  post(members[peer].address, route(rank, peer, lane), std::move(payload));
}

Until Communicator::flushed(int peer) {
  return Until([address = members[peer].address] { return isFlushed(address); });
}

void Communicator::sendBuffered(int peer, Lane lane, Payload payload, size_t dataSize) {
  const size_t slotSize = slotSizeOf(lane);
  const size_t slots = std::max<size_t>(1, (dataSize + slotSize - 1) / slotSize);
  unread_[{peer, lane}].push_back(slots);
  send(peer, lane, std::move(payload));
}

Task Communicator::waitForRoom(int peer, Lane lane) {
  std::deque<size_t>& unread = unread_[{peer, lane}];
  while (std::accumulate(unread.begin(), unread.end(), size_t{0}) > kSlots) {
    co_await receive(peer, receiptsOf(lane));
    unread.pop_front();
  }
  co_await flushed(peer);
}

Task Communicator::acknowledge(int peer, Lane lane) {
  send(peer, receiptsOf(lane), share(""));
  co_await flushed(peer);
}

bool Communicator::addConnection(int peer, Lane lane) {
  std::lock_guard held(connectionsLock_);
  return connections_.emplace(peer, lane).second;
}

std::set<int> Communicator::connectedPeers() {
  std::lock_guard held(connectionsLock_);
  std::set<int> peers;
  for (const auto& [peer, _] : connections_) peers.insert(peer);
  return peers;
}

ncclResult_t Communicator::checkReady() const {
  if (aborted || !callsInProgress) return ncclSuccess;
  return complain(ncclInvalidArgument,
                  "Attempt to use communicator before the previous operation returned ncclSuccess");
}

void Communicator::cancelPendingCalls() {
  cancellations++;
  announce();
}

bool Communicator::fail(ncclResult_t result, const std::string& reason) {
  if (error != ncclSuccess) return false;
  logWarning(reason);  // First, since torch asks for it as soon as it sees the error.
  error = result;
  announce();
  return true;
}

}  // namespace vgpu
