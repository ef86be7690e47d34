// Calls between this library and Python. Python's own are declared here, because its headers are
// often not installed.
#pragma once

extern "C" {
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int state);
void PyErr_Clear();
}

// Marks a function that Python calls through ctypes.
#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace vgpu {

inline bool runsPython() { return PyGILState_GetThisThreadState() != nullptr; }

// A kernel that is written in Python leaves its exception set, beside the C++ one that it throws.
inline void forgetPythonError() {
  const int state = PyGILState_Ensure();
  PyErr_Clear();
  PyGILState_Release(state);
}

}  // namespace vgpu
