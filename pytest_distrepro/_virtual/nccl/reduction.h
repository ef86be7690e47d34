// The arithmetic of reductions. Each rank `prepare`s its part, and one rank `reduce`s them all.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "nccl/api.h"

namespace vgpu {

// Zero for a type that NCCL does not have.
size_t widthOf(ncclDataType_t type);

struct Reduction {
  // Looks up an op that ncclRedOpCreatePreMulSum made, since it may be destroyed before it runs.
  ncclResult_t resolve(ncclRedOp_t given, ncclDataType_t dataType);

  void prepare(char* data, size_t count, int ranks) const;

  // Leaves the result in the first part. Like NCCL, it rounds to the data's type at every step.
  void reduce(std::vector<std::string>& parts, size_t count) const;

  ncclRedOp_t op = ncclSum;
  ncclDataType_t type = ncclInt8;
  std::string hostFactor;
  const void* deviceFactor = nullptr;
};

}  // namespace vgpu
