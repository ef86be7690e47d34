// The allocators that tensors get their memory from.
#pragma once

#include <c10/core/Storage.h>

namespace vgpu {

// Puts an allocator in front of torch's caching one. It notes the peak of allocated bytes, and
// serves the temporary tensors of kernels that are written in Python.
void followDeviceAllocations();

// Whether this is such a temporary. A real kernel would have kept it in registers, so it takes none
// of the card's memory, and no other stream can race with it.
bool isScratch(const c10::Storage& storage);

// Makes the host's large tensors take address space only. By default the system refuses to promise
// more memory than it has, to one tensor or to a fork.
void allocateHostTensorsLazily();

}  // namespace vgpu
