// Which of NCCL's algorithms a collective uses. Each algorithm has connections of its own, and its
// first use blocks the host until the peers have come to use it too.
#pragma once

namespace vgpu {

// On one node of cards like ours, NCCL's tuning prefers the ring for every collective. Only an
// all-reduce can use the tree instead, which it does here if NCCL_ALGO rules the ring out.
bool allReduceUsesTree();

}  // namespace vgpu
