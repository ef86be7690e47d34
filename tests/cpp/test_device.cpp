// Streams, events and memory.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <string_view>

#include "device/progress.h"
#include "device/streams.h"
#include "device/weightless.h"
#include "harness.h"

using namespace testing;
using namespace vgpu;

namespace {

// Holds up a stream until it is opened.
struct Gate {
  explicit Gate(cudaStream_t stream) {
    enqueue(streamOf(stream), {"a gate", [this] { return isOpen.load(); }});
  }

  void open() {
    isOpen = true;
    announce();
  }

  std::atomic<bool> isOpen{false};
};

void queueCall(cudaStream_t stream, std::function<void()> call) {
  enqueue(streamOf(stream), {"a call", [call] {
                               call();
                               return true;
                             }});
}

}  // namespace

TEST(stepsRunInOrderThoughTheyOverfillTheQueue) {
  const cudaStream_t stream = newStream();
  Gate gate(stream);
  std::vector<int> order;
  std::atomic<int> issued{0};
  onThreads(2, [&](int thread) {
    if (thread == 1) {
      waitUntil([&] { return issued >= 4000; });
      return gate.open();
    }
    for (int step = 0; step < 6000; step++) {
      queueCall(stream, [&, step] { order.push_back(step); });
      if (++issued == 4000) announce();
    }
  });
  cudaStreamSynchronize(stream);
  CHECK(order.size() == 6000 && std::ranges::is_sorted(order));
}

TEST(threadsThatShareAStreamNeverRunTwoStepsAtOnce) {
  const cudaStream_t stream = newStream();
  int count = 0;  // Only the stream orders the accesses to it.
  onThreads(4, [&](int) {
    for (int step = 0; step < 500; step++) queueCall(stream, [&] { count++; });
    cudaStreamSynchronize(stream);
  });
  CHECK(count == 2000);
}

TEST(anEventOrdersTwoStreamsAndMayBeDestroyedMeanwhile) {
  const cudaStream_t first = newStream(), second = newStream();
  int value = 0;
  Gate gate(first);
  queueCall(first, [&] { value = 1; });
  cudaEvent_t event;
  cudaEventCreate(&event);
  cudaEventRecord(event, first);
  cudaStreamWaitEvent(second, event, 0);
  CHECK(cudaEventQuery(event) == cudaErrorNotReady);
  cudaEventDestroy(event);
  queueCall(second, [&] { value *= 2; });
  CHECK(cudaStreamQuery(second) == cudaErrorNotReady);
  gate.open();
  cudaStreamSynchronize(second);
  CHECK(value == 2);
}

TEST(pageableMemoryMayBeFreedAsSoonAsACopyReturns) {
  for (const size_t count : {size_t{16}, size_t{1} << 18}) {
    int* const onDevice = onCard(std::vector<int>(count));
    Gate gate(nullptr);
    onThreads(2, [&](int thread) {
      if (thread == 1) return gate.open();
      const std::vector<int> sevens(count, 7);
      cudaMemcpyAsync(onDevice, sevens.data(), count * sizeof(int), cudaMemcpyHostToDevice, 0);
    });
    CHECK(fromCard(onDevice, count) == std::vector<int>(count, 7));
  }
}

TEST(aFailedStepIsReportedAtEverySyncAndDropsLaterWork) {
  bool ran = false;
  CHECK(cudaDeviceSynchronize() == cudaSuccess);
  queueCall(nullptr, [] { throw std::runtime_error("on purpose"); });
  queueCall(nullptr, [&] { ran = true; });
  CHECK(cudaStreamSynchronize(nullptr) == cudaErrorLaunchFailure);
  CHECK(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
  CHECK(std::string_view(cudaGetErrorString(cudaErrorLaunchFailure)).ends_with("on purpose"));
  CHECK(!ran);
}

TEST(threadsTogetherGetNoMoreThanTheCardHas) {
  setenv("DISTREPRO_VIRTUAL_GPU_BYTES", "10485760", true);
  std::vector<void*> blocks(16);
  onThreads(16, [&](int thread) { cudaMalloc(&blocks[thread], 1 << 20); });
  CHECK(std::ranges::count(blocks, nullptr) == 6);
  onThreads(16, [&](int thread) { cudaFree(blocks[thread]); });
  size_t free = 0, total = 0;
  cudaMemGetInfo(&free, &total);
  CHECK(free == total);
}

TEST(clearingAndSparseCopiesChangeTheirBytesAndNoOthers) {
  constexpr size_t kSize = 5 * 4096;
  for (const size_t start : {0, 1, 4095, 4096}) {
    for (const size_t size : {0, 1, 4096, 4097, 3 * 4096 + 5}) {
      char* const memory = onCard(std::vector<char>(kSize, 1));
      std::vector<char> expected(kSize, 1);
      std::fill_n(expected.begin() + start, size, 0);
      clearMemory(memory + start, size);
      CHECK(fromCard(memory, kSize) == expected);

      std::iota(expected.begin() + start, expected.begin() + start + size, 0);
      copySparsely(memory + start, expected.data() + start, size);
      CHECK(fromCard(memory, kSize) == expected);
    }
  }
}
