// Unix sockets in the abstract namespace, which vanish with their process however it ends.
// Anyone on the machine can see their names, so both ends check the other's user.
#pragma once

#include <cstdint>

namespace vgpu {

using Address = uint64_t;  // Of a process. It is random, so runs share nothing.

uint64_t randomId();

// Each returns a descriptor, or throws std::system_error. Reads and writes must pass MSG_DONTWAIT.
int listenAt(Address address);
int connectTo(Address address);  // -1 if no process of this user is there.
int acceptFrom(int listener);    // -1 if no process of this user is waiting.

}  // namespace vgpu
