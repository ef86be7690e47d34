// The collectives that NCCL runs over a ring or a tree.
//
// Those that need every rank go through rank 0, which takes the fewest messages.
//
// A broadcast and a reduce pass along the ring, which here is in the order of the ranks. With four
// ranks and rank 1 as the root, a broadcast goes 1 -> 2 -> 3 -> 0, and a reduce 2 -> 3 -> 0 -> 1.
// So a rank needs all those before it. It needs the next one only if the data overfills the buffer.
//
// Ranks whose calls differ hang: NCCL does that or returns garbage.
//
// In a weightless process a large call sends the same messages without their data. Such a message
// makes the whole result blank, and the receivers clear their output.
#include <algorithm>

#include "device/weightless.h"
#include "nccl/algorithms.h"
#include "nccl/group.h"
#include "nccl/log.h"
#include "nccl/reduction.h"

namespace vgpu {
namespace {

enum class Kind { kAllReduce, kReduceScatter, kReduce, kAllGather, kBroadcast };

// It ends each message.
struct Signature {
  size_t count;
  Kind kind;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  int root = 0;

  bool operator==(const Signature&) const = default;
};

struct Collective {
  bool reduces() const { return is.kind != Kind::kAllGather && is.kind != Kind::kBroadcast; }
  size_t bytes() const { return is.count * widthOf(is.type); }
  size_t inputCount() const {
    return is.count * (is.kind == Kind::kReduceScatter ? comm.size() : 1);
  }

  size_t outputBytes() const { return bytes() * (is.kind == Kind::kAllGather ? comm.size() : 1); }

  std::vector<Access> accesses() const {
    const bool isRoot = comm.rank == is.root;
    const Access in = reading(input, inputCount() * widthOf(is.type));
    const Access out = writing(output, outputBytes());
    if (is.kind == Kind::kReduce && !isRoot) return {in};
    if (is.kind == Kind::kBroadcast && !isRoot) return {out};
    if (is.kind == Kind::kBroadcast && input == output) return {in};
    return {out, in};
  }

  Payload sign(std::string data) const { return share(std::move(data.append(pack(is)))); }

  std::string contribution() const {
    if (skipped) return {};
    const size_t size = inputCount() * widthOf(is.type);
    std::string data;
    data.reserve(size + sizeof is);
    data.append(static_cast<const char*>(input), size);
    if (reduces()) reduction.prepare(data.data(), inputCount(), comm.size());
    return data;
  }

  void deliver(const std::string& data) const {
    if (data.empty()) clearMemory(output, outputBytes());
    data.copy(static_cast<char*>(output), data.size());
  }

  int nextRank() const { return (comm.rank + 1) % comm.size(); }
  int previousRank() const { return (comm.rank + comm.size() - 1) % comm.size(); }

  Communicator& comm;
  const void* input;
  void* output;
  Signature is;
  bool skipped;
  Reduction reduction = {};
};

Task receiveData(const Collective& call, int peer, std::string& data) {
  data = co_await call.comm.receive(peer, Lane::kCollective);
  const size_t size = data.size() - sizeof(Signature);
  if (unpack<Signature>(data.substr(size)) != call.is) {
    logWarning("Rank " + std::to_string(peer) +
               " of this communicator is in a different collective");
    co_await Forever();
  }
  data.resize(size);
}

// Returns the result for all ranks together. It uses up the parts.
std::string combined(const Collective& call, std::vector<std::string>& parts) {
  if (std::ranges::any_of(parts, &std::string::empty)) return {};
  if (call.reduces()) {
    for (size_t rank = 1; rank < parts.size(); rank++) {
      call.reduction.accumulate(parts[0].data(), parts[rank].data(), call.inputCount());
    }
    call.reduction.finish(parts[0].data(), call.inputCount(), call.comm.size());
  } else {
    for (size_t rank = 1; rank < parts.size(); rank++) parts[0] += parts[rank];
  }
  return std::move(parts[0]);
}

void answerAll(const Collective& call, std::string result) {
  const bool isScattered = call.is.kind == Kind::kReduceScatter && !result.empty();
  Payload answer;
  if (!isScattered) answer = call.sign(std::move(result));
  for (int peer = 0; peer < call.comm.size(); peer++) {
    if (isScattered) answer = call.sign(result.substr(peer * call.bytes(), call.bytes()));
    call.comm.send(peer, Lane::kCollective, answer);
  }
}

Task throughRankZero(Collective call) {
  Communicator& comm = call.comm;
  comm.send(0, Lane::kCollective, call.sign(call.contribution()));
  if (comm.rank == 0) {
    std::vector<std::string> parts(comm.size());
    for (int peer = 0; peer < comm.size(); peer++) co_await receiveData(call, peer, parts[peer]);
    answerAll(call, combined(call, parts));
    for (int peer = 0; peer < comm.size(); peer++) co_await comm.flushed(peer);
  }
  std::string result;
  co_await receiveData(call, 0, result);
  call.deliver(result);
}

Task passOn(const Collective& call, std::string data) {
  call.comm.sendBuffered(call.nextRank(), Lane::kCollective, call.sign(std::move(data)),
                         call.bytes());
  co_await call.comm.waitForRoom(call.nextRank(), Lane::kCollective);
}

Task broadcastFromRoot(Collective call) {
  const bool isFirst = call.comm.rank == call.is.root;
  const bool isLast = call.nextRank() == call.is.root;
  std::string data;
  if (isFirst) {
    data = call.contribution();
  } else {
    co_await receiveData(call, call.previousRank(), data);
  }
  if (!isFirst || call.input != call.output) call.deliver(data);
  if (!isLast) co_await passOn(call, std::move(data));
  if (!isFirst) co_await call.comm.acknowledge(call.previousRank(), Lane::kCollective);
}

Task reduceToRoot(Collective call) {
  const bool isFirst = call.previousRank() == call.is.root;
  const bool isLast = call.comm.rank == call.is.root;
  std::string total = call.contribution();
  if (!isFirst) {
    std::string earlier;
    co_await receiveData(call, call.previousRank(), earlier);
    if (earlier.empty()) total.clear();
    if (!total.empty()) call.reduction.accumulate(total.data(), earlier.data(), call.is.count);
  }
  if (isLast) {
    if (!total.empty()) call.reduction.finish(total.data(), call.is.count, call.comm.size());
    call.deliver(total);
  } else {
    co_await passOn(call, std::move(total));
  }
  if (!isFirst) co_await call.comm.acknowledge(call.previousRank(), Lane::kCollective);
}

Task protocolOf(const Collective& call) {
  if (call.is.kind == Kind::kBroadcast) return broadcastFromRoot(call);
  if (call.is.kind == Kind::kReduce) return reduceToRoot(call);
  return throughRankZero(call);
}

// NCCL connects the neighbours, and then gathers from every rank how that went.
void connectAlgorithm(Communicator& comm, Kind kind) {
  if (setting("NCCL_RUNTIME_CONNECT") == "0") return;  // All were connected with the communicator.
  const bool usesTree = kind == Kind::kAllReduce && allReduceUsesTree();
  const Lane lane = usesTree ? Lane::kTreeReady : Lane::kRingReady;
  for (int peer = 0; peer < comm.size(); peer++) addHandshake(comm, peer, lane, lane);
}

ncclResult_t issue(const void* input, void* output, Signature is, ncclComm_t handle,
                   cudaStream_t stream) {
  Communicator& comm = Communicator::of(handle);
  if (const ncclResult_t error = checkUsable(comm)) return error;
  if (!comm.hasRank(is.root)) return complain(ncclInvalidArgument, "invalid root");
  if (!widthOf(is.type)) return complain(ncclInvalidArgument, "invalid type");
  Collective call{comm, input, output, is, false};
  call.skipped = isSkipped(is.type, call.inputCount());
  if (call.reduces()) {
    if (const ncclResult_t error = call.reduction.resolve(is.op, is.type)) return error;
    call.is.op = call.reduction.op;
  } else {
    // An all-gather and a broadcast move bytes, whatever their type.
    call.is.count = call.bytes();
    call.is.type = ncclInt8;
  }
  if (is.count == 0) return ncclSuccess;  // NCCL drops an empty collective.
  connectAlgorithm(comm, is.kind);
  addPart(comm, stream, {Track::kCollectives}, protocolOf(call), call.accesses());
  return submit();
}

}  // namespace

extern "C" {

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issue(input, output, {count, Kind::kAllReduce, type, op}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issue(input, output, {count, Kind::kReduceScatter, type, op}, comm, stream);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return issue(input, output, {count, Kind::kReduce, type, op, root}, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(input, output, {count, Kind::kAllGather, type}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return issue(input, output, {count, Kind::kBroadcast, type, ncclSum, root}, comm, stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

}  // extern "C"
}  // namespace vgpu
