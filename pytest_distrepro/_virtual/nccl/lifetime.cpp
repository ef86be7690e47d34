// Making communicators. They end in ending.cpp.
//
// A unique id holds the address of the process that made it. Each rank sends its own address there,
// and gets everyone's back once all have come. A split does the same through the parent's rank 0.
#include <algorithm>
#include <numeric>

#include "cuda/status.h"
#include "device/cards.h"
#include "device/faults.h"
#include "device/progress.h"
#include "nccl/group.h"
#include "nccl/log.h"

namespace vgpu {
namespace {

struct UniqueId {
  uint64_t communicator;
  Address root;
};

struct Greeting {
  Member member;
  int card, rank, size;
};

struct SplitChoice {
  uint64_t randomId;  // The first member's names the new communicator.
  int color, key;
};

constexpr int kRoot = -1;

Route bootstrapRoute(uint64_t communicator, int to) { return {communicator, kRoot, to, 0}; }

Step introduceRanks(uint64_t communicator) {
  auto introduce = [communicator, all = std::string()]() mutable {
    while (auto greeting = take(bootstrapRoute(communicator, kRoot))) all += *greeting;
    const int count = static_cast<int>(all.size() / sizeof(Greeting));
    if (count == 0 || count < unpack<Greeting>(all).size) return false;
    const Payload everyone = share(all);
    for (int index = 0; index < count; index++) {
      const auto greeting = unpack<Greeting>(all, index);
      post(greeting.member.address, bootstrapRoute(communicator, greeting.rank), everyone);
    }
    return true;
  };
  return {"NCCL's bootstrap", introduce};
}

void admit(Communicator& comm, const std::string& greetings) {
  std::set<int> ranks;
  std::set<std::pair<uint64_t, int>> cards;
  for (size_t index = 0; index < greetings.size() / sizeof(Greeting); index++) {
    const auto greeting = unpack<Greeting>(greetings, index);
    if (greeting.size != comm.size() || !ranks.insert(greeting.rank).second) {
      comm.fail(ncclInvalidUsage, "The ranks disagree on their number, or two have the same rank");
      return;
    }
    comm.members[greeting.rank] = greeting.member;
    cards.emplace(greeting.member.host, greeting.card);
  }
  if (cards.size() < ranks.size() && setting("NCCL_MULTI_RANK_GPU_ENABLE") != "1") {
    comm.fail(ncclInvalidUsage,
              "Multiple Ranks are using the same GPU/Partition. "
              "Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration.");
  }
}

Task joinCommunicator(Communicator& comm, Address root) {
  const uint64_t host = std::hash<std::string>()(setting("NCCL_HOSTID"));
  const Greeting mine{{ownAddress(), host}, visibleCards()[comm.device], comm.rank, comm.size()};
  post(root, bootstrapRoute(comm.id, kRoot), share(pack(mine)));
  std::optional<std::string> greetings;
  Until answered([&] {
    const bool ended = hasEnded(root);
    greetings = take(bootstrapRoute(comm.id, comm.rank));
    return greetings || ended;
  });
  co_await answered;
  if (greetings) {
    admit(comm, *greetings);
  } else {
    comm.fail(ncclRemoteError,
              "The process that made the unique id has ended, or is on another machine, which "
              "virtual GPUs cannot reach");
  }
}

// Gives every member what all of them brought, in the order of their ranks.
Task exchangeAtSetup(Communicator& comm, std::string mine, std::string& all) {
  comm.send(0, Lane::kSetup, share(mine));
  if (comm.rank != 0) {
    all = co_await comm.receive(0, Lane::kSetup);
    co_return;
  }
  for (int peer = 0; peer < comm.size(); peer++) all += co_await comm.receive(peer, Lane::kSetup);
  const Payload everyone = share(all);
  for (int peer = 1; peer < comm.size(); peer++) comm.send(peer, Lane::kSetup, everyone);
}

Communicator& newCommunicator(int device, const ncclConfig_t* config, bool blocksByDefault) {
  auto& comm = *new Communicator;
  comm.device = device;
  comm.blocking = blocksByDefault;
  if (config && config->blocking != NCCL_CONFIG_UNDEF_INT) comm.blocking = config->blocking;
  return comm;
}

// `ranks` are the parent's, in their new order.
void inherit(Communicator& child, const Communicator& parent, const std::vector<int>& ranks) {
  for (int rank : ranks) {
    if (rank == parent.rank) child.rank = child.size();
    child.members.push_back(parent.members[rank]);
  }
}

Task splitCommunicator(Communicator& parent, SplitChoice mine, Communicator& child,
                       ncclComm_t* result) {
  std::string all;
  co_await exchangeAtSetup(parent, pack(mine), all);
  if (mine.color == NCCL_SPLIT_NOCOLOR) co_return;
  std::vector<int> ranks;
  for (int rank = 0; rank < parent.size(); rank++) {
    if (unpack<SplitChoice>(all, rank).color == mine.color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return unpack<SplitChoice>(all, rank).key; });
  child.id = unpack<SplitChoice>(all, ranks.front()).randomId;
  inherit(child, parent, ranks);
  *result = child.handle();
}

Task meet(Communicator& comm) {
  std::string empty;
  co_await exchangeAtSetup(comm, empty, empty);
}

Task nothing() { co_return; }

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* result) try {
  if (!startDriver()) return complain(ncclUnhandledCudaError, "CUDA was started before a fork");
  const UniqueId id{randomId(), ownAddress()};
  *result = {};
  std::memcpy(result->internal, &id, sizeof id);
  runInBackground(introduceRanks(id.communicator));
  return ncclSuccess;
} catch (const std::exception& error) {
  return complain(ncclSystemError, error.what());
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int size, ncclUniqueId unique, int rank,
                                    ncclConfig_t* config) {
  if (const cudaError_t error = driverStatus()) {
    return complain(ncclUnhandledCudaError, cudaGetErrorString(error));
  }
  if (rank < 0 || rank >= size) return complain(ncclInvalidArgument, "Invalid rank requested");
  const auto id = unpack<UniqueId>(pack(unique));
  Communicator& comm = newCommunicator(currentDevice(), config, true);
  comm.id = id.communicator;
  comm.rank = rank;
  comm.members.resize(size);
  *result = comm.handle();
  logInfo("Using network Virtual");
  addSetup(comm, joinCommunicator(comm, id.root));
  return submit();
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(result, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* result, int size, int rank, int,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return ncclCommInitRankConfig(result, size, ids[0], rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* results, int size, const int* devices) {
  ncclUniqueId id;
  if (const ncclResult_t error = ncclGetUniqueId(&id)) return error;
  for (int rank = 0; devices && rank < size; rank++) {
    if (!isDevice(devices[rank])) return complain(ncclInvalidArgument, "Invalid device");
  }
  const int before = currentDevice();
  ncclGroupStart();
  for (int rank = 0; rank < size; rank++) {
    cudaSetDevice(devices ? devices[rank] : rank);
    ncclCommInitRank(&results[rank], size, id, rank);
  }
  currentDevice() = before;
  return ncclGroupEnd();
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* result,
                           ncclConfig_t* config) {
  Communicator& parent = Communicator::of(handle);
  if (const ncclResult_t error = parent.checkReady()) return error;
  Communicator& child = newCommunicator(parent.device, config, parent.blocking);
  *result = nullptr;
  addSetup(parent, splitCommunicator(parent, {randomId(), color, key}, child, result));
  return submit();
}

// Only the ranks that stay call it, so they cannot talk through the parent.
ncclResult_t ncclCommShrink(ncclComm_t handle, int* excluded, int excludedCount, ncclComm_t* result,
                            ncclConfig_t* config, int flags) {
  Communicator& parent = Communicator::of(handle);
  std::vector<int> ranks(parent.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  for (int index = 0; index < excludedCount; index++) std::erase(ranks, excluded[index]);
  if (!std::ranges::count(ranks, parent.rank)) {
    return complain(ncclInvalidArgument, "A rank cannot exclude itself");
  }
  if (flags & NCCL_SHRINK_ABORT) {
    parent.cancelPendingCalls();
    waitUntil([&] { return !parent.callsInProgress; });
    synchronize(parent.lastLaunch);
  }
  if (const ncclResult_t error = parent.checkReady()) return error;
  Communicator& child = newCommunicator(parent.device, config, parent.blocking);
  child.id = std::hash<std::string>()(pack(parent.id) + pack(parent.shrinks++));
  inherit(child, parent, ranks);
  *result = child.handle();
  addSetup(child, meet(child));
  addSetup(parent, nothing());  // A caller that does not block asks the parent whether it is done.
  return submit();
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  if (!handle) return complain(ncclInvalidArgument, "comm argument is NULL");
  Communicator& comm = Communicator::of(handle);
  *state = comm.callsInProgress ? ncclInProgress : comm.error.load();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t handle, int* count) {
  const Communicator& comm = Communicator::of(handle);
  *count = comm.size();
  return comm.checkReady();
}

ncclResult_t ncclCommUserRank(const ncclComm_t handle, int* rank) {
  const Communicator& comm = Communicator::of(handle);
  *rank = comm.rank;
  return comm.checkReady();
}

ncclResult_t ncclCommCuDevice(const ncclComm_t handle, int* device) {
  const Communicator& comm = Communicator::of(handle);
  *device = comm.device;
  return comm.checkReady();
}

}  // extern "C"
}  // namespace vgpu
