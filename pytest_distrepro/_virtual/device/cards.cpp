#include "device/cards.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sstream>

#include "device/progress.h"

namespace vgpu {
namespace {

struct Driver {
  std::once_flag started;
  bool forked = false;
  bool launchesBlock = false;
  std::vector<int> visible;
  std::atomic<bool> contexts[kMostCards] = {};
};

// -1 unless the name is a card's number, or the start of just one card's UUID.
int cardNamed(const std::string& name) {
  std::vector<int> matches;
  for (int card = 0; card < installedCards(); card++) {
    const bool byUuid = name.starts_with("GPU-") && uuidOf(card).starts_with(name);
    if (byUuid || name == std::to_string(card)) matches.push_back(card);
  }
  return matches.size() == 1 ? matches[0] : -1;
}

// CUDA's rules: a bad name ends the list, and a repeated one empties it.
std::vector<int> readVisibleCards() {
  std::vector<int> cards;
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    for (int card = 0; card < installedCards(); card++) cards.push_back(card);
    return cards;
  }
  std::istringstream names(chosen);
  for (std::string name; std::getline(names >> std::ws, name, ',');) {
    const int card = cardNamed(name.substr(0, name.find(' ')));
    if (card < 0) break;
    if (std::count(cards.begin(), cards.end(), card)) return {};
    cards.push_back(card);
  }
  return cards;
}

bool readLaunchBlocking() {
  const char* value = std::getenv("CUDA_LAUNCH_BLOCKING");
  return value && std::atoi(value) != 0;
}

}  // namespace

int installedCards() {
  const char* count = std::getenv("DISTREPRO_VIRTUAL_GPUS");
  return count ? std::clamp(std::atoi(count), 0, kMostCards) : 0;
}

size_t cardMemory() {
  const char* bytes = std::getenv("DISTREPRO_VIRTUAL_GPU_BYTES");
  return bytes ? std::strtoull(bytes, nullptr, 10) : size_t{80} << 30;
}

std::string uuidOf(int card) {
  char uuid[48];  // After the card's number it spells "virtual-gpus".
  std::snprintf(uuid, sizeof uuid, "GPU-%08x-7669-7274-7561-6c2d67707573", card);
  return uuid;
}

bool startDriver() {
  auto& driver = immortal<Driver>();
  std::call_once(driver.started, [&] {
    driver.visible = readVisibleCards();
    driver.launchesBlock = readLaunchBlocking();
    pthread_atfork(nullptr, nullptr, [] { immortal<Driver>().forked = true; });
  });
  return !driver.forked;
}

bool isForkedChild() { return immortal<Driver>().forked; }

bool launchesBlock() { return immortal<Driver>().launchesBlock; }

const std::vector<int>& visibleCards() { return immortal<Driver>().visible; }

bool isDevice(int device) { return device >= 0 && device < std::ssize(visibleCards()); }

int& currentDevice() {
  thread_local int device = 0;
  return device;
}

void createContext(int device) { immortal<Driver>().contexts[device] = true; }

bool hasContext(int device) { return isDevice(device) && immortal<Driver>().contexts[device]; }

}  // namespace vgpu
