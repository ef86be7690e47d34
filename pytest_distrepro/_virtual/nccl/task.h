// Protocols are written as coroutines, and driven by polling, like every step of a stream:
//
//   Task ping(Communicator& comm) {
//     comm.send(1, Lane::kSetup, "ping");
//     std::string reply = co_await comm.receive(1, Lane::kSetup);
//   }
//
// A task does nothing until `advance`, which takes it as far as it can go without blocking.
#pragma once

#include <coroutine>
#include <functional>
#include <memory>
#include <utility>

namespace vgpu {

// What a task can wait for.
struct Awaitable {
  virtual ~Awaitable() = default;
  virtual bool advance() = 0;  // True once the wait is over.

  bool await_ready() { return advance(); }
  void await_suspend(auto waiter) { waiter.promise().awaited = this; }
  void await_resume() {}
};

class Task : public Awaitable {
 public:
  struct promise_type {
    Awaitable* awaited = nullptr;

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }
  };

  bool advance() override {
    const auto handle = Handle::from_address(frame_.get());
    while (!handle.done()) {
      Awaitable* awaited = handle.promise().awaited;
      if (awaited && !awaited->advance()) return false;
      handle.resume();
    }
    return true;
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Task(Handle handle)
      : frame_(handle.address(), [](void* frame) { Handle::from_address(frame).destroy(); }) {}

  std::shared_ptr<void> frame_;  // Shared, because a step must be copyable.
};

class Until : public Awaitable {
 public:
  explicit Until(std::function<bool()> condition) : condition_(std::move(condition)) {}
  bool advance() override { return condition_(); }

 private:
  std::function<bool()> condition_;
};

struct Forever : Awaitable {
  bool advance() override { return false; }
};

}  // namespace vgpu
