// Which cards there are. A "card" is numbered as NVML does, a "device" as this process sees it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace vgpu {

constexpr const char* kCardName = "Virtual GPU";
constexpr int kMostCards = 127;  // torch keeps a device's index in a signed byte.

// These two are read from the environment on every call, so that nothing is fixed before a fork.
int installedCards();
size_t cardMemory();

std::string uuidOf(int card);

// Fixes the visible cards, as the driver does. False in the child of a process that had done so.
bool startDriver();
bool isForkedChild();

// Whether CUDA_LAUNCH_BLOCKING was on when the driver started.
bool launchesBlock();

// Indexed by device. The driver must have been started.
const std::vector<int>& visibleCards();
bool isDevice(int device);

int& currentDevice();  // Of this thread.

// torch avoids devices that have no context yet.
void createContext(int device);
bool hasContext(int device);

}  // namespace vgpu
