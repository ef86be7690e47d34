// Messages between processes. One connection each way serves all the communicators that two of them
// share, and a thread that sleeps in epoll moves the bytes. No call here blocks.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "nccl/wire/sockets.h"

namespace vgpu {

// Messages of one route arrive in order.
struct Route {
  uint64_t communicator;
  int32_t from, to;
  int64_t lane;

  auto operator<=>(const Route&) const = default;
};

using Payload = std::shared_ptr<const std::string>;

Address ownAddress();

// A message to a process that has ended is dropped.
void post(Address to, const Route& route, Payload payload);

// Whether all that was posted to it would still arrive if this process ended now.
bool isFlushed(Address to);

std::optional<std::string> take(const Route& route);

// True only once all that the process sent can be taken. Its end is announced from now on.
bool hasEnded(Address process);

}  // namespace vgpu
