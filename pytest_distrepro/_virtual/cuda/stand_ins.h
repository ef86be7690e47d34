// What happens in a call that torch links to and that no file here implements.
//
// Such a call must not reach NVIDIA's libraries, which stay loaded and would be handed our streams
// and communicators. `linked_calls.py` finds these calls in the installed torch, chooses one of the
// functions below for each, and writes a STAND_IN line for it.
#pragma once

namespace vgpu {

// Each of these fails with a sentence that names the call and a way round it.
int refuseGraphCall(const char* name);
int refuseSharingCall(const char* name);
int refusePoolCall(const char* name);
int refuseRuntimeCall(const char* name);
int refuseNcclCall(const char* name);

// A setting of a maths library, which succeeds and has no effect.
int ignoreSetting(const char* name);

// Work of a maths library that the host code does not look at again. A dry run drops it.
int dropWork(const char* name);

// A call whose result the host code needs. The operator leaves its dry run, and waits for its
// stream instead.
int endDryRun(const char* name);

}  // namespace vgpu

// The definition is weak, so an implementation in any other file takes its place.
#define STAND_IN(name, behaviour) \
  extern "C" __attribute__((weak)) int name() { return vgpu::behaviour(#name); }
