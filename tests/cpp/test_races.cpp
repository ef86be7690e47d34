// The race detector, and the geometry that it rests on.
#include <algorithm>
#include <atomic>
#include <random>
#include <set>

#include "harness.h"
#include "races/detector.h"

using namespace testing;
using namespace vgpu;

namespace {

struct AnyOrigin : Origin {
  bool pinnedTensorLives() const override { return true; }
};

struct RaceCounter : RaceObserver {
  RaceCounter() { watchForRaces(this); }
  ~RaceCounter() override { watchForRaces(nullptr); }
  std::shared_ptr<const Origin> origin() override { return std::make_shared<AnyOrigin>(); }
  Poller poller() override { return Poller::kProgram; }
  const void* currentStream(int) override { return nullptr; }
  bool mayBeAwaitedUnseen(bool) override { return false; }
  void report(const Race&) override { races++; }

  std::atomic<int> races{0};
};

void addBytes(std::set<uintptr_t>& bytes, uintptr_t start, size_t run,
              std::span<const Repeat> repeats) {
  if (repeats.empty()) {
    for (size_t offset = 0; offset < run; offset++) bytes.insert(start + offset);
    return;
  }
  for (size_t index = 0; index < repeats[0].count; index++) {
    addBytes(bytes, start + index * repeats[0].stride, run, repeats.subspan(1));
  }
}

}  // namespace

TEST(extentsOverlapJustWhenTheyShareAByte) {
  std::minstd_rand random(1);
  const auto draw = [&](std::set<uintptr_t>& bytes) {
    const uintptr_t start = 1000 + random() % 60;
    const size_t run = 1 + random() % 4;
    std::vector<Repeat> repeats(random() % 4);
    for (Repeat& repeat : repeats) repeat = {random() % 30, 1 + random() % 3};
    addBytes(bytes, start, run, repeats);
    return Extent(reinterpret_cast<void*>(start), run, repeats);
  };
  for (int round = 0; round < 5000; round++) {
    std::set<uintptr_t> mine, yours;
    const Extent one = draw(mine), other = draw(yours);
    const bool share = std::ranges::any_of(mine, [&](auto byte) { return yours.contains(byte); });
    CHECK(one.overlaps(other) == share);
    CHECK(one.end() == *mine.rbegin() + 1);
    CHECK(!one.covers(other) || std::ranges::includes(mine, yours));
  }
}

TEST(onlyWritesThatNothingOrdersRace) {
  char* const memory = onCard(std::vector<char>(64));
  const cudaStream_t first = newStream(), second = newStream();
  RaceCounter counter;
  cudaMemsetAsync(memory, 1, 32, first);
  cudaMemsetAsync(memory + 32, 2, 32, second);
  CHECK(counter.races == 0);
  orderAfter(streamOf(second), markOf(streamOf(first)));
  cudaMemsetAsync(memory, 3, 64, second);
  CHECK(counter.races == 0);
  cudaMemsetAsync(memory + 63, 4, 1, first);
  CHECK(counter.races == 1);
}

TEST(threadsMayUsePollAndFreeAtOnce) {
  char* const memory = onCard(std::vector<char>(4 * 64));
  RaceCounter counter;
  onThreads(4, [&](int thread) {
    const cudaStream_t stream = newStream();
    for (int round = 0; round < 300; round++) {
      cudaMemsetAsync(memory + 64 * thread, round, 64, stream);
      if (round % 7 == 0) cudaStreamQuery(stream);
      if (round % 11 == 0) noteFree({memory + 64 * thread, 64}, streamOf(stream));
    }
  });
  CHECK(counter.races == 0);
}
