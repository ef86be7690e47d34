#include "nccl/reduction.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <map>
#include <mutex>
#include <span>
#include <type_traits>

#include "device/progress.h"
#include "device/weightless.h"
#include "nccl/log.h"

namespace vgpu {
namespace {

struct ScaledSums {
  std::mutex lock;
  std::map<int, Reduction> byHandle;
  int nextHandle = ncclNumOps;
};

// Calls `body` with a value of the C++ type.
void withType(ncclDataType_t type, auto body) {
  // clang-format off
  switch (type) {
    case ncclInt8: return body(int8_t{});
    case ncclUint8: return body(uint8_t{});
    case ncclInt32: return body(int32_t{});
    case ncclUint32: return body(uint32_t{});
    case ncclInt64: return body(int64_t{});
    case ncclUint64: return body(uint64_t{});
    case ncclFloat16: return body(c10::Half{});
    case ncclBfloat16: return body(c10::BFloat16{});
    case ncclFloat32: return body(float{});
    case ncclFloat64: return body(double{});
    default: return;
  }
  // clang-format on
}

bool isFloat8(ncclDataType_t type) { return type == ncclFloat8e4m3 || type == ncclFloat8e5m2; }

template <class T>
std::span<T> elements(char* data, size_t count) {
  return {reinterpret_cast<T*>(data), count};
}

template <class T>
T combine(ncclRedOp_t op, T a, T b) {
  if (op == ncclProd) return a * b;
  if (op == ncclMax) return a < b || a != a ? b : a;  // A number beats NaN, as in fmax.
  if (op == ncclMin) return b < a || a != a ? b : a;
  return a + b;
}

}  // namespace

size_t widthOf(ncclDataType_t type) {
  size_t width = isFloat8(type) ? 1 : 0;
  withType(type, [&](auto value) { width = sizeof value; });
  return width;
}

bool isSkipped(ncclDataType_t type, size_t count) {
  if (type == ncclInt8 || type == ncclUint8) return isSkipped(Element::kByte, count);
  const bool isInteger =
      type == ncclInt32 || type == ncclUint32 || type == ncclInt64 || type == ncclUint64;
  return isSkipped(isInteger ? Element::kOther : Element::kFloat, count);
}

ncclResult_t Reduction::resolve(ncclRedOp_t given, ncclDataType_t dataType) {
  if (isFloat8(dataType)) {
    return complain(ncclInvalidArgument, "FP8 reduction support begins with sm90 capable devices.");
  }
  op = given;
  type = dataType;
  if (given < ncclNumOps) return ncclSuccess;
  auto& sums = immortal<ScaledSums>();
  std::lock_guard held(sums.lock);
  const auto made = sums.byHandle.find(given);
  if (made == sums.byHandle.end() || made->second.type != dataType) {
    return complain(ncclInvalidArgument, "The reduction is unknown, or was made for another type");
  }
  *this = made->second;
  return ncclSuccess;
}

void Reduction::prepare(char* data, size_t count, int ranks) const {
  withType(type, [&]<class T>(T factor) {
    if (deviceFactor) {
      factor = *static_cast<const T*>(deviceFactor);
    } else if (!hostFactor.empty()) {
      factor = *reinterpret_cast<const T*>(hostFactor.data());
    } else if (op == ncclAvg && !std::is_integral_v<T>) {
      factor = static_cast<T>(1.0 / ranks);
    } else {
      return;
    }
    for (T& value : elements<T>(data, count)) value = value * factor;
  });
}

void Reduction::accumulate(char* total, const char* part, size_t count) const {
  withType(type, [&]<class T>(T) {
    const auto sums = elements<T>(total, count);
    const auto* added = reinterpret_cast<const T*>(part);
    for (size_t i = 0; i < count; i++) sums[i] = combine(op, sums[i], added[i]);
  });
}

void Reduction::finish(char* total, size_t count, int ranks) const {
  if (op != ncclAvg) return;
  withType(type, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      for (T& value : elements<T>(total, count)) value /= static_cast<T>(ranks);
    }
  });
}

extern "C" {

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* result, void* factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t) {
  Reduction sum;
  sum.type = type;
  if (residence == ncclScalarDevice) {
    sum.deviceFactor = factor;
  } else {
    sum.hostFactor.assign(static_cast<const char*>(factor), widthOf(type));
  }
  auto& sums = immortal<ScaledSums>();
  std::lock_guard held(sums.lock);
  *result = static_cast<ncclRedOp_t>(sums.nextHandle++);
  sums.byHandle[*result] = sum;
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t) {
  auto& sums = immortal<ScaledSums>();
  std::lock_guard held(sums.lock);
  return sums.byHandle.erase(op) ? ncclSuccess : complain(ncclInvalidArgument, "Unknown reduction");
}

}  // extern "C"
}  // namespace vgpu
