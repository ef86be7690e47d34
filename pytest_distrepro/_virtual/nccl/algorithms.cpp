#include "nccl/algorithms.h"

#include <algorithm>
#include <cctype>
#include <sstream>
#include <string>

#include "nccl/log.h"

namespace vgpu {

// NCCL_ALGO holds lists such as "ring,tree" or "^ring", separated by semicolons. A list may start
// with the one collective that it is for, as in "ring;allreduce:tree". The last that applies wins.
bool allReduceUsesTree() {
  std::string chosen = setting("NCCL_ALGO");
  if (chosen.empty()) return false;
  std::ranges::transform(chosen, chosen.begin(), [](unsigned char c) { return std::tolower(c); });
  bool allowsRing = true;
  std::istringstream lists(chosen);
  for (std::string list; std::getline(lists >> std::ws, list, ';');) {
    const bool isForOneCollective = list.find(':') != list.npos;
    if (isForOneCollective && !list.starts_with("allreduce")) continue;
    const bool namesRing = list.find("ring") != list.npos;
    const bool excludes = list.find('^') != list.npos;
    allowsRing = namesRing != excludes;
  }
  return !allowsRing;
}

}  // namespace vgpu
