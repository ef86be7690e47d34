// The two ways in which the device says no: a kernel that failed, and a thing that it cannot do.
#pragma once

#include <string>

namespace vgpu {

// As after a device-side assert, all later work is dropped and every later sync reports it.
void failDevice(const std::string& reason);

// The first failure's reason, or null.
const char* deviceFailure();

// The sentence that refuses `thing`.
std::string refusal(const std::string& thing, const std::string& wayRound);

}  // namespace vgpu
