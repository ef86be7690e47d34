// One rank's end of a communicator: its members, and the messages that pass between them.
#pragma once

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "device/streams.h"
#include "nccl/api.h"
#include "nccl/task.h"
#include "nccl/wire/transport.h"

namespace vgpu {

// Kinds of message that never wait behind one another.
enum class Lane {
  // Between hosts, which in NCCL talk over sockets.
  kSetup,
  kReadyToSend,
  kReadyToReceive,
  kRingReady,
  kTreeReady,
  kClosed,
  kLoss,
  // Between kernels, which within a node talk through memory.
  kTransfer,
  kTransferReceipt,
  kCollective,
  kCollectiveReceipt,
};

struct Member {
  Address address;
  uint64_t host;  // NCCL_HOSTID lets ranks pose as machines, each with cards of its own.
};

template <class Plain>
std::string pack(const Plain& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class Plain>
Plain unpack(const std::string& bytes, size_t index = 0) {
  Plain value;
  std::memcpy(&value, bytes.data() + index * sizeof value, sizeof value);
  return value;
}

inline Payload share(std::string bytes) {
  return std::make_shared<const std::string>(std::move(bytes));
}

class Communicator;

// The next message from a peer. If the peer has ended it never comes, and the communicator fails
// wherever NCCL would see a socket close. A kernel that waits for its own node just hangs.
class Arrival : public Awaitable {
 public:
  Arrival(Communicator& comm, int peer, Lane lane) : comm_(comm), peer_(peer), lane_(lane) {}
  bool advance() override;
  std::string await_resume() { return std::move(message_); }

 private:
  Communicator& comm_;
  int peer_;
  Lane lane_;
  std::string message_;
};

// Never freed, since steps that an abort has cut short may still be queued.
class Communicator {
 public:
  static Communicator& of(ncclComm_t handle) { return *reinterpret_cast<Communicator*>(handle); }
  ncclComm_t handle() { return reinterpret_cast<ncclComm_t>(this); }

  int size() const { return static_cast<int>(members.size()); }
  bool hasRank(int peer) const { return peer >= 0 && peer < size(); }
  bool sharesHostWith(int peer) const { return members[peer].host == members[rank].host; }
  Route route(int from, int to, Lane lane) const { return {id, from, to, static_cast<int>(lane)}; }

  void send(int peer, Lane lane, Payload payload);
  Arrival receive(int peer, Lane lane) { return {*this, peer, lane}; }
  Until flushed(int peer);

  // A buffered message ends its sender's part at once if the route's buffer has room for it, and
  // otherwise when the receiver has taken enough. `lane` is kTransfer or kCollective.
  void sendBuffered(int peer, Lane lane, Payload payload, size_t dataSize);
  Task waitForRoom(int peer, Lane lane);
  Task acknowledge(int peer, Lane lane);

  // Notes a connection that is about to be made, and returns false if it has been made before.
  bool addConnection(int peer, Lane lane);
  std::set<int> connectedPeers();

  // Returns the error with which NCCL refuses a call while a non-blocking one is under way.
  ncclResult_t checkReady() const;

  // Ends the set-up and the kernels of all calls so far, and lets later ones run.
  void cancelPendingCalls();

  // Keeps the first error. Its kernels stay stuck until an abort, as NCCL's do.
  bool fail(ncclResult_t result, const std::string& reason);

  uint64_t id = 0;
  int rank = 0;
  int device = 0;
  std::vector<Member> members;
  bool blocking = true;

  std::atomic<bool> aborted{false};
  std::atomic<bool> revoked{false};
  std::atomic<bool> closed{false};  // See ending.cpp.
  std::atomic<uint64_t> cancellations{0};
  std::atomic<ncclResult_t> error{ncclSuccess};
  std::atomic<int> callsInProgress{0};

  // Only for the thread that makes its calls.
  Mark lastLaunch;
  uint64_t shrinks = 0;

 private:
  std::mutex connectionsLock_;  // A watchdog's thread may abort at any time.
  std::set<std::pair<int, Lane>> connections_;

  // Only for its launches, which run one at a time. The slots that each unread message takes.
  std::map<std::pair<int, Lane>, std::deque<size_t>> unread_;
};

}  // namespace vgpu
