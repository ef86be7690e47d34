// How threads wait. Nothing polls on a timer: a waiter sleeps until something is announced.
#pragma once

#include <functional>

namespace vgpu {

// Wakes every waiter, to look again at what it waits for.
void announce();

// `done` is called with no lock held: at once, and then after each announcement.
void waitUntil(const std::function<bool()>& done);

// Starts a detached thread that takes none of the program's signals.
void startThread(const char* name, std::function<void()> body);

// The process's one T. It is never destroyed, since threads outlive `exit`.
template <class T>
T& immortal() {
  static T* const only = new T;
  return *only;
}

}  // namespace vgpu
