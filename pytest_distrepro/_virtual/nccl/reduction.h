// The arithmetic of reductions. Each rank prepares its part, the parts are accumulated one by one,
// and the rank that has the total finishes it.
#pragma once

#include <cstddef>
#include <string>

#include "nccl/api.h"

namespace vgpu {

// Zero for a type that NCCL does not have.
size_t widthOf(ncclDataType_t type);

// Whether a weightless process leaves so many elements out of its messages.
bool isSkipped(ncclDataType_t type, size_t count);

struct Reduction {
  // Looks up an op that ncclRedOpCreatePreMulSum made, since it may be destroyed before it runs.
  ncclResult_t resolve(ncclRedOp_t given, ncclDataType_t dataType);

  void prepare(char* data, size_t count, int ranks) const;

  // Adds one rank's part to the total. Like NCCL, it rounds to the data's type at every step.
  void accumulate(char* total, const char* part, size_t count) const;

  void finish(char* total, size_t count, int ranks) const;

  ncclRedOp_t op = ncclSum;
  ncclDataType_t type = ncclInt8;
  std::string hostFactor;
  const void* deviceFactor = nullptr;
};

}  // namespace vgpu
