// Device memory is host memory. This is the register of which addresses count as what.
#pragma once

#include <cstddef>
#include <optional>

namespace vgpu {

struct Block {
  enum Kind {
    kCard,     // Only this kind takes room on the card.
    kPinned,   // Host memory that the card can reach.
    kScratch,  // A temporary of a kernel that is written in Python. See kernels/allocators.h.
  };

  char* start;
  size_t size;
  int device;
  Kind kind;
};

// False if the card has no room for it.
bool addBlock(const Block& block);
std::optional<Block> removeBlock(const void* start);

// Nothing for ordinary, pageable memory.
std::optional<Block> blockAt(const void* address);
size_t bytesFree(int device);

// From now on torch's operators allocate their tensors through this c10::Allocator.
void replaceTorchsAllocator(void* allocator);

}  // namespace vgpu
