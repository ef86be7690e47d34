// NCCL, between processes and so over the real transport.
#include <unistd.h>

#include <thread>

#include "device/weightless.h"
#include "harness.h"
#include "nccl/api.h"

using namespace testing;

namespace {

// Makes a communicator of so many processes, and gives each its end.
void onRanks(int size, const std::function<void(int rank, ncclComm_t comm)>& body) {
  int pipeEnds[2];
  CHECK(pipe(pipeEnds) == 0);
  onProcesses(size, [&](int rank) {
    ncclUniqueId id;
    if (rank == 0) {
      CHECK(ncclGetUniqueId(&id) == ncclSuccess);
      for (int peer = 1; peer < size; peer++) CHECK(write(pipeEnds[1], &id, sizeof id) > 0);
    } else {
      CHECK(read(pipeEnds[0], &id, sizeof id) == sizeof id);
    }
    cudaSetDevice(rank);
    ncclComm_t comm;
    CHECK(ncclCommInitRank(&comm, size, id, rank) == ncclSuccess);
    body(rank, comm);
    ncclCommDestroy(comm);
  });
}

// The larger takes many writes to a socket, and overfills a route's buffer.
constexpr size_t kCounts[] = {3, 700'001};

}  // namespace

TEST(collectivesGiveTheirValues) {
  onRanks(3, [](int rank, ncclComm_t comm) {
    for (const size_t count : kCounts) {
      const auto allAre = [&](const int* part, int value) {
        return fromCard(part, count) == std::vector<int>(count, value);
      };
      int* const mine = onCard(std::vector<int>(count, rank + 1));
      int* const all = onCard(std::vector<int>(3 * count));
      ncclAllGather(mine, all, count, ncclInt32, comm, nullptr);
      CHECK(allAre(all, 1) && allAre(all + 2 * count, 3));
      ncclReduceScatter(all, mine, count, ncclInt32, ncclSum, comm, nullptr);
      CHECK(allAre(mine, 3 * (rank + 1)));
      ncclReduce(mine, all, count, ncclInt32, ncclMax, 1, comm, nullptr);
      CHECK(allAre(all, rank == 1 ? 9 : 1));
      ncclBroadcast(all, mine, count, ncclInt32, 1, comm, nullptr);
      ncclAllReduce(mine, mine, count, ncclInt32, ncclSum, comm, nullptr);
      CHECK(allAre(mine, 27));
    }
  });
}

TEST(aGroupOfTransfersPassesRoundARing) {
  onRanks(4, [](int rank, ncclComm_t comm) {
    for (const size_t count : kCounts) {
      int* const sent = onCard(std::vector<int>(count, rank));
      int* const received = onCard(std::vector<int>(count, -1));
      ncclGroupStart();
      ncclRecv(received, count, ncclInt32, (rank + 3) % 4, comm, nullptr);
      ncclSend(sent, count, ncclInt32, (rank + 1) % 4, comm, nullptr);
      CHECK(ncclGroupEnd() == ncclSuccess);
      CHECK(fromCard(received, count) == std::vector<int>(count, (rank + 3) % 4));
    }
  });
}

TEST(threadsUseSplitCommunicatorsAtOnce) {
  onRanks(2, [](int rank, ncclComm_t parent) {
    ncclComm_t children[3];
    for (ncclComm_t& child : children) ncclCommSplit(parent, 0, rank, &child, nullptr);
    onThreads(3, [&](int thread) {
      cudaSetDevice(rank);
      const cudaStream_t stream = newStream();
      int* const value = onCard(std::vector<int>{1});
      for (int round = 0; round < 20; round++) {
        ncclAllReduce(value, value, 1, ncclInt32, ncclSum, children[thread], stream);
      }
      cudaStreamSynchronize(stream);
      CHECK(fromCard(value, 1)[0] == 1 << 20);
      ncclCommDestroy(children[thread]);
    });
  });
}

TEST(anAbortFromAnotherThreadEndsCallsThatDisagree) {
  onRanks(2, [](int rank, ncclComm_t comm) {
    int* const values = onCard(std::vector<int>(2));
    ncclAllReduce(values, values, 1 + rank, ncclInt32, ncclSum, comm, nullptr);
    CHECK(cudaStreamQuery(nullptr) == cudaErrorNotReady);
    const std::jthread watchdog([&] { ncclCommAbort(comm); });
    CHECK(cudaStreamSynchronize(nullptr) == cudaSuccess);
  });
}

TEST(aPeerThatEndsDuringSetUpIsAnError) {
  onRanks(2, [](int rank, ncclComm_t comm) {
    int* const value = onCard(std::vector<int>{1});
    if (rank == 1) _exit(0);
    CHECK(ncclAllReduce(value, value, 1, ncclInt32, ncclSum, comm, nullptr) == ncclRemoteError);
  });
}

TEST(weightlessMessagesClearTheirOutputAndNoMore) {
  vgpu::becomeWeightless();
  onRanks(2, [](int rank, ncclComm_t comm) {
    constexpr size_t kCount = vgpu::kMostComputedFloats + 1;
    const std::function<void(float*)> calls[] = {
        [&](float* data) { ncclAllReduce(data, data, kCount, ncclFloat, ncclAvg, comm, 0); },
        [&](float* data) { ncclReduce(data, data, kCount, ncclFloat, ncclSum, 1, comm, 0); },
        [&](float* data) { ncclBcast(data, kCount, ncclFloat, 0, comm, 0); },
        [&](float* data) {
          if (rank == 0) ncclSend(data, kCount, ncclFloat, 1, comm, 0);
          if (rank == 1) ncclRecv(data, kCount, ncclFloat, 0, comm, 0);
        }};
    std::vector<float> cleared(kCount + 1);
    cleared.back() = 1;
    for (const auto& call : calls) {
      float* const data = onCard(std::vector<float>(kCount + 1, 1));
      call(data);
      const std::vector<float> result = fromCard(data, kCount + 1);
      CHECK(rank == 0 || result == cleared);
    }
  });
}
