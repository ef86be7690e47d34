#include "device/progress.h"

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <cstdint>
#include <mutex>
#include <thread>

namespace vgpu {
namespace {

struct News {
  std::mutex lock;  // No other is taken under it, so `announce` may be called under any.
  std::condition_variable arrived;
  uint64_t count = 0;
};

}  // namespace

void announce() {
  auto& news = immortal<News>();
  {
    std::lock_guard held(news.lock);
    news.count++;
  }
  news.arrived.notify_all();
}

// The count is read before `done` is asked. So a change that comes just after the question has
// already raised the count, and the wait returns at once.
void waitUntil(const std::function<bool()>& done) {
  auto& news = immortal<News>();
  std::unique_lock held(news.lock);
  while (true) {
    const uint64_t seen = news.count;
    held.unlock();
    if (done()) return;
    held.lock();
    news.arrived.wait(held, [&] { return news.count != seen; });
  }
}

void startThread(const char* name, std::function<void()> body) {
  std::thread([name, body = std::move(body)] {
    sigset_t blocked;
    sigfillset(&blocked);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  }).detach();
}

}  // namespace vgpu
