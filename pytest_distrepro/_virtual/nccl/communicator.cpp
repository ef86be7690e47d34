#include "nccl/communicator.h"

#include <algorithm>
#include <numeric>

#include "device/progress.h"
#include "nccl/log.h"

namespace vgpu {
namespace {

// One of NCCL's channels, over PCIe or a network.
constexpr size_t kSlots = 8;
constexpr size_t kSlotSize = 128 << 10;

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
  const bool ended = hasEnded(comm_.members[peer_]);
  const auto loss = take(comm_.route(peer_, comm_.rank, Lane::kLoss));
  if (loss) reportLoss(comm_, unpack<int>(*loss));
  if (auto message = take(comm_.route(peer_, comm_.rank, lane_))) {
    message_ = std::move(*message);
    return true;
  }
  if (ended) reportLoss(comm_, peer_);
  return false;
}

void Communicator::send(int peer, Lane lane, Payload payload) {
  post(members[peer], route(rank, peer, lane), std::move(payload));
}

Until Communicator::flushed(int peer) {
  return Until([address = members[peer]] { return isFlushed(address); });
}

void Communicator::sendBuffered(int peer, Lane lane, Payload payload, size_t dataSize) {
  const size_t slots = std::max<size_t>(1, (dataSize + kSlotSize - 1) / kSlotSize);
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

bool Communicator::fail(ncclResult_t result, const std::string& reason) {
  if (error != ncclSuccess) return false;
  logWarning(reason);  // First, since torch asks for it as soon as it sees the error.
  error = result;
  announce();
  return true;
}

}  // namespace vgpu
