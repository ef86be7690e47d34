#include "device/memory.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "device/cards.h"
#include "device/progress.h"

namespace vgpu {
namespace {

struct Blocks {
  size_t roomOn(int device) const { return cardMemory() - std::min(cardMemory(), inUse[device]); }

  std::mutex lock;  // No other lock is ever taken under it, so any may be held around it.
  std::map<const void*, Block> byStart;
  size_t inUse[kMostCards] = {};
};

}  // namespace

bool addBlock(const Block& block) {
  auto& blocks = immortal<Blocks>();
  std::lock_guard held(blocks.lock);
  if (block.kind == Block::kCard) {
    if (block.size > blocks.roomOn(block.device)) return false;
    blocks.inUse[block.device] += block.size;
  }
  blocks.byStart[block.start] = block;
  createContext(block.device);
  return true;
}

std::optional<Block> removeBlock(const void* start) {
  auto& blocks = immortal<Blocks>();
  std::lock_guard held(blocks.lock);
  const auto removed = blocks.byStart.extract(start);
  if (!removed) return std::nullopt;
  const Block block = removed.mapped();
  if (block.kind == Block::kCard) blocks.inUse[block.device] -= block.size;
  return block;
}

std::optional<Block> blockAt(const void* address) {
  auto& blocks = immortal<Blocks>();
  std::lock_guard held(blocks.lock);
  const auto next = blocks.byStart.upper_bound(address);
  if (next == blocks.byStart.begin()) return std::nullopt;
  const Block& block = std::prev(next)->second;
  if (address >= block.start + block.size) return std::nullopt;
  return block;
}

size_t bytesFree(int device) {
  auto& blocks = immortal<Blocks>();
  std::lock_guard held(blocks.lock);
  return blocks.roomOn(device);
}

}  // namespace vgpu
