#include "device/faults.h"

#include <atomic>
#include <cstdio>
#include <cstring>

#include "device/progress.h"

namespace vgpu {
namespace {

std::atomic<const char*> firstFailure{nullptr};

}  // namespace

void failDevice(const std::string& reason) {
  const char* none = nullptr;
  if (firstFailure.compare_exchange_strong(none, strdup(reason.c_str()))) {
    std::fprintf(stderr, "%s\n", reason.c_str());  // The program may end before it syncs.
    announce();
  }
}

const char* deviceFailure() { return firstFailure; }

std::string refusal(const std::string& thing, const std::string& wayRound) {
  return "Virtual GPUs do not support " + thing + ": " + wayRound + ".";
}

}  // namespace vgpu
