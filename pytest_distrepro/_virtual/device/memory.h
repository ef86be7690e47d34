// Device memory is host memory. This is the register of which addresses count as what.
#pragma once

#include <cstddef>
#include <optional>

namespace vgpu {

struct Block {
  char* start;
  size_t size;
  int device;
  bool pinned;  // Host memory, which takes none of the card's.
};

// False if the card has no room for it.
bool addBlock(const Block& block);
std::optional<Block> removeBlock(const void* start);

// Nothing for ordinary, pageable memory.
std::optional<Block> blockAt(const void* address);
size_t bytesInUse(int device);

}  // namespace vgpu
