// The accesses of one stream that the host has not waited for. Of those alike, only the last.
#pragma once

#include <functional>
#include <map>

#include "races/detector.h"

namespace vgpu {

class History {
 public:
  struct Entry {
    uint64_t position;
    uint64_t serial;  // Counts the uses of all streams.
    std::shared_ptr<const Origin> origin;
    std::shared_ptr<const Mark> reply;  // Of a send. It has no stream until a receive is issued.
    Memory memory = Memory::kSameTensor;
  };

  void add(const Access& access, Entry entry);
  uint64_t lastPosition() const { return lastPosition_; }

  // Visits the entries whose bounds meet those of `bytes`, and drops those for which it says false.
  void sift(const Extent& bytes, const std::function<bool(const Access&, Entry&)>& keep);

 private:
  // By the bit width of their span, which limits how far before an address a match can start.
  std::map<int, std::map<Access, Entry>> byWidth_;
  uint64_t lastPosition_ = 0;
};

}  // namespace vgpu
