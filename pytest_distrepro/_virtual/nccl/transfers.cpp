// Sends and receives, and the collectives that NCCL makes of them.
//
// They match in order on each route. The first on a route blocks the host until the peer's first in
// the other role. A receive of another size than its send hangs.
//
// A message is its data followed by its size. A weightless process leaves large data out.
#include "device/weightless.h"
#include "nccl/group.h"
#include "nccl/log.h"
#include "nccl/reduction.h"

namespace vgpu {
namespace {

Task sendBytes(Communicator& comm, const char* data, size_t size, int peer, bool skipped) {
  std::string message;
  if (!skipped) {
    message.reserve(size + sizeof size);
    message.append(data, size);
  }
  message += pack(size);
  comm.sendBuffered(peer, Lane::kTransfer, share(std::move(message)), size);
  co_await comm.waitForRoom(peer, Lane::kTransfer);
}

Task receiveBytes(Communicator& comm, char* data, size_t size, int peer) {
  const std::string message = co_await comm.receive(peer, Lane::kTransfer);
  const size_t carried = message.size() - sizeof size;
  const size_t sent = unpack<size_t>(message.substr(carried));
  if (sent != size) {
    logWarning("Rank " + std::to_string(peer) + " of this communicator sent " +
               std::to_string(sent) + " bytes instead of " + std::to_string(size));
    co_await Forever();
  }
  if (carried < size) clearMemory(data, size);
  message.copy(data, carried);
  co_await comm.acknowledge(peer, Lane::kTransfer);
}

// The transfers of one call, which are all of one size.
struct Transfers {
  Transfers(size_t count, ncclDataType_t type, ncclComm_t handle, cudaStream_t stream)
      : comm(Communicator::of(handle)),
        size(count * widthOf(type)),
        skipped(isSkipped(type, count)),
        stream(stream) {}

  void send(int peer, const void* buffer, int index = 0) {
    const char* data = static_cast<const char*>(buffer) + index * size;
    addHandshake(comm, peer, Lane::kReadyToSend, Lane::kReadyToReceive);
    addPart(comm, stream, {Track::kSends, peer}, sendBytes(comm, data, size, peer, skipped),
            {reading(data, size)});
  }

  void receive(int peer, void* buffer, int index = 0) {
    char* data = static_cast<char*>(buffer) + index * size;
    addHandshake(comm, peer, Lane::kReadyToReceive, Lane::kReadyToSend);
    addPart(comm, stream, {Track::kReceives, peer}, receiveBytes(comm, data, size, peer),
            {writing(data, size)});
  }

  Communicator& comm;
  size_t size;
  bool skipped;
  cudaStream_t stream;
};

ncclResult_t invalidPeer(int peer) {
  return complain(ncclInvalidArgument, "invalid peer or root " + std::to_string(peer));
}

}  // namespace

extern "C" {

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  Transfers call(count, type, comm, stream);
  if (const ncclResult_t error = checkUsable(call.comm)) return error;
  if (!call.comm.hasRank(peer)) return invalidPeer(peer);
  call.send(peer, input);
  return submit();
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  Transfers call(count, type, comm, stream);
  if (const ncclResult_t error = checkUsable(call.comm)) return error;
  if (!call.comm.hasRank(peer)) return invalidPeer(peer);
  call.receive(peer, output);
  return submit();
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  if (count == 0) return ncclSuccess;
  Transfers call(count, type, comm, stream);
  if (const ncclResult_t error = checkUsable(call.comm)) return error;
  for (int peer = 0; peer < call.comm.size(); peer++) {
    call.send(peer, input, peer);
    call.receive(peer, output, peer);
  }
  return submit();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  Transfers call(count, type, comm, stream);
  if (const ncclResult_t error = checkUsable(call.comm)) return error;
  if (!call.comm.hasRank(root)) return invalidPeer(root);
  if (count == 0) return ncclSuccess;
  call.send(root, input);
  if (call.comm.rank == root) {
    for (int peer = 0; peer < call.comm.size(); peer++) call.receive(peer, output, peer);
  }
  return submit();
}

ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream) {
  Transfers call(count, type, comm, stream);
  if (const ncclResult_t error = checkUsable(call.comm)) return error;
  if (!call.comm.hasRank(root)) return invalidPeer(root);
  if (count == 0) return ncclSuccess;
  if (call.comm.rank == root) {
    for (int peer = 0; peer < call.comm.size(); peer++) call.send(peer, input, peer);
  }
  call.receive(root, output);
  return submit();
}

}  // extern "C"
}  // namespace vgpu
