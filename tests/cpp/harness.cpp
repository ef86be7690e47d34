#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

namespace testing {
namespace {

constexpr unsigned kPatience = 120;  // Seconds.

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

pid_t startProcess(const std::function<void()>& body) {
  std::fflush(nullptr);
  if (const pid_t child = fork()) return child;
  alarm(kPatience);
  body();
  _exit(0);  // The library's threads are still running, as they are when a rank is killed.
}

bool succeeds(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace

bool add(const char* name, void (*test)()) { return tests().emplace(name, test).second; }

void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
  _exit(1);
}

void onProcesses(int count, const std::function<void(int)>& body) {
  std::vector<pid_t> children;
  for (int rank = 0; rank < count; rank++) children.push_back(startProcess([&] { body(rank); }));
  bool allSucceed = true;
  for (pid_t child : children) allSucceed &= succeeds(child);
  CHECK(allSucceed);
}

void onThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  for (int index = 0; index < count; index++) threads.emplace_back(body, index);
}

cudaStream_t newStream() {
  cudaStream_t stream = nullptr;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  return stream;
}

}  // namespace testing

// An argument chooses the tests whose names contain it.
int main(int count, char** arguments) {
  setenv("DISTREPRO_VIRTUAL_GPUS", "4", true);
  unsetenv("CUDA_VISIBLE_DEVICES");
  int passed = 0, failed = 0;
  for (const auto& [name, test] : testing::tests()) {
    if (count > 1 && name.find(arguments[1]) == name.npos) continue;
    if (testing::succeeds(testing::startProcess(test))) {
      passed++;
    } else {
      failed++;
      std::printf("FAILED %s\n", name.c_str());
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed || !passed;
}
