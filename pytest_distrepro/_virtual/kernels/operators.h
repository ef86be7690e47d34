// Follows the operators that each thread is in, and tells the race detector of those that touch
// pinned memory from the host. It uses the hook of torch's profiler.
#pragma once

#include <c10/core/Storage.h>

#include <optional>
#include <string>

namespace vgpu {

void followOperators();

// The one that the program called: `linear`, not the `addmm` inside it. Empty outside any.
std::string calledOperator();

bool isInAtenOperator();
bool isInCollective();

// Of the `copy_` under way on this thread, if it has a pinned side.
std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> pinnedSideOfCopy();

}  // namespace vgpu
