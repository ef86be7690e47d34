// NCCL's log, which follows NCCL_DEBUG and NCCL_DEBUG_FILE.
#pragma once

#include <string>

#include "nccl/api.h"

namespace vgpu {

void logInfo(const std::string& text);

// Also keeps the text for ncclGetLastError, which torch quotes in its exceptions.
void logWarning(const std::string& text);

// Warns, and returns the error.
ncclResult_t complain(ncclResult_t error, const std::string& text);

// An environment variable, or "".
std::string setting(const char* name);

}  // namespace vgpu
