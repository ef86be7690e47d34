#include "nccl/log.h"

#include <strings.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "device/cards.h"
#include "device/progress.h"

namespace vgpu {
namespace {

struct LastWarning {
  std::mutex lock;
  std::string text;
};

std::string hostName() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

bool debugLevelIs(const char* level) {
  return strcasecmp(setting("NCCL_DEBUG").c_str(), level) == 0;
}

void substitute(std::string& text, const std::string& pattern, const std::string& value) {
  const size_t at = text.find(pattern);
  if (at != std::string::npos) text.replace(at, pattern.size(), value);
}

FILE* openLog() {
  std::string path = setting("NCCL_DEBUG_FILE");
  substitute(path, "%h", hostName());
  substitute(path, "%p", std::to_string(getpid()));
  FILE* file = std::fopen(path.c_str(), "we");
  return file ? file : stdout;
}

void writeLine(const char* level, const std::string& text) {
  static FILE* const log = openLog();
  std::fprintf(log, "%s:%d:%d [%d] NCCL %s %s\n", hostName().c_str(), getpid(), gettid(),
               currentDevice(), level, text.c_str());
  std::fflush(log);
}

bool logsInfo() { return debugLevelIs("INFO") || debugLevelIs("TRACE"); }

}  // namespace

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

void logInfo(const std::string& text) {
  if (logsInfo()) writeLine("INFO", text);
}

void logWarning(const std::string& text) {
  if (logsInfo() || debugLevelIs("WARN")) writeLine("WARN", text);
  auto& last = immortal<LastWarning>();
  std::lock_guard held(last.lock);
  last.text = text;
}

ncclResult_t complain(ncclResult_t error, const std::string& text) {
  logWarning(text);
  return error;
}

extern "C" const char* ncclGetLastError(ncclComm_t) {
  thread_local std::string copy;
  auto& last = immortal<LastWarning>();
  std::lock_guard held(last.lock);
  copy = last.text;
  return copy.c_str();
}

}  // namespace vgpu
