// Just enough to test the device's library without torch. `make sweep-sanitizers` runs it.
//
// Each test runs in a process of its own, because the library's state can never be reset. A test
// that hangs is ended by an alarm.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <initializer_list>
#include <vector>

namespace testing {

bool add(const char* name, void (*test)());
[[noreturn]] void fail(const char* file, int line, const char* condition);

// Runs `body(rank)` in so many processes at once. The caller must not have started the driver.
void onProcesses(int count, const std::function<void(int)>& body);

// Runs `body(index)` on so many threads at once.
void onThreads(int count, const std::function<void(int)>& body);

cudaStream_t newStream();

// An array in the current card's memory.
template <class T>
T* onCard(const std::vector<T>& values) {
  void* memory = nullptr;
  cudaMalloc(&memory, values.size() * sizeof(T));
  cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
  return static_cast<T*>(memory);
}

template <class T>
std::vector<T> fromCard(const T* memory, size_t count) {
  std::vector<T> values(count);
  cudaMemcpy(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost);
  return values;
}

}  // namespace testing

#define TEST(name)                                             \
  static void name();                                          \
  static const bool name##IsAdded = testing::add(#name, name); \
  static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : testing::fail(__FILE__, __LINE__, #__VA_ARGS__))
