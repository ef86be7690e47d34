// Logs the CUDA calls with which torch orders its streams and waits for its GPU.
//
// torch makes these calls from C++, on any thread, often while it holds a lock of its own or while
// an exception is in flight. No Python may run there. So `follow` puts the wrappers below into the
// import tables of torch's libraries. A wrapper makes the same call with the same arguments,
// returns its result, and appends to a ring buffer. Python reads the buffer later, on a thread of
// its own.
//
// The answers that torch gets when it polls an event go into a table instead. A watchdog repeats
// its questions for as long as a job hangs, and would overwrite the buffer.
//
// The file needs no header of torch, CUDA or Python, so one build serves every version of them.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// The same numbers and fields as `CudaStep` and `CudaEntry` in cuda_log.py.
enum step { RECORD, WAIT, STREAM_SYNC, EVENT_SYNC, DEVICE_SYNC, UPLOAD, FREE, RETURNED, FAILED };
struct entry {
  uint64_t step, thread, native_id, card, stream, event, time;
};

enum { CAPACITY = 32768 };
static struct entry ring[CAPACITY];
static uint64_t appended;
// Nothing else is called or locked while this is held, so it cannot be part of a deadlock.
static pthread_mutex_t ring_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_ring(void) { pthread_mutex_lock(&ring_lock); }
static void unlock_ring(void) { pthread_mutex_unlock(&ring_lock); }

// In nanoseconds, on the clock of Python's `time.monotonic`.
static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

// What CUDA has said of an event since it was last recorded. A time of 0 means never.
struct answers {
  uint64_t event, recorded_at, ready_by, unready_at;
};
enum { TABLE_SIZE = 16384, PLACES = 8 };
static struct answers table[TABLE_SIZE + PLACES];  // Guarded by the ring's lock.

// Returns the event's row, or else the row among its places that was recorded longest ago.
static struct answers* row_for(uint64_t event) {
  struct answers* first = table + (event * UINT64_C(0x9E3779B97F4A7C15) >> 40) % TABLE_SIZE;
  struct answers* oldest = first;
  for (struct answers* row = first; row < first + PLACES; row++) {
    if (row->event == event) return row;
    if (row->recorded_at < oldest->recorded_at) oldest = row;
  }
  return oldest;
}

// Copies an event's row. The copy has another event if this one has been pushed out.
void copy_answers(uint64_t event, struct answers* copy) {
  lock_ring();
  *copy = *row_for(event);
  unlock_ring();
}

static void append(struct entry entry) {
  entry.thread = (uintptr_t)pthread_self();
  entry.time = now();
  lock_ring();
  ring[appended++ % CAPACITY] = entry;
  if (entry.step == RECORD) *row_for(entry.event) = (struct answers){entry.event, entry.time};
  unlock_ring();
}

// Appends an entry of Python's, so that it has its place among those of the wrappers.
void mark(unsigned step, unsigned first, uint64_t second) {
  append((struct entry){.step = step, .stream = first, .event = second});
}

// Copies up to `most` entries, starting with number `next`, and returns how many it copied. If that
// entry has been overwritten, it moves `next` on to the oldest one that is left.
int copy_entries(uint64_t* next, struct entry* copies, int most) {
  int count = 0;
  lock_ring();
  if (appended - *next > CAPACITY) *next = appended - CAPACITY;
  for (; count < most && *next + count < appended; count++) {
    copies[count] = ring[(*next + count) % CAPACITY];
  }
  unlock_ring();
  return count;
}

// CUDA's own functions. Each returns 0 for success, and streams and events are pointers.
static struct {
  int (*cudaGetDevice)(int*);
  int (*cudaPointerGetAttributes)(void*, const void*);
  int (*cudaEventRecord)(void*, void*);
  int (*cudaEventRecordWithFlags)(void*, void*, unsigned);
  int (*cudaEventQuery)(void*);
  int (*cudaStreamWaitEvent)(void*, void*, unsigned);
  int (*cudaStreamSynchronize)(void*);
  int (*cudaEventSynchronize)(void*);
  int (*cudaDeviceSynchronize)(void);
  int (*cudaMemcpyAsync)(void*, const void*, size_t, int, void*);
  int (*cudaFree)(void*);
} cuda;

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
enum { NOT_READY = 600 };

static struct entry entry_for(enum step step, void* stream, void* event) {
  int card = 0;
  cuda.cudaGetDevice(&card);
  return (struct entry){
      .step = step, .card = card, .stream = (uintptr_t)stream, .event = (uintptr_t)event};
}

static int log_order(int error, enum step step, void* stream, void* event) {
  if (!error) append(entry_for(step, stream, event));
  return error;
}

static void begin_wait(enum step step, void* stream, void* event) {
  struct entry entry = entry_for(step, stream, event);
  entry.native_id = syscall(SYS_gettid);
  append(entry);
}

static int end_wait(int error) {
  append((struct entry){.step = error ? FAILED : RETURNED});
  return error;
}

static int event_record(void* event, void* stream) {
  return log_order(cuda.cudaEventRecord(event, stream), RECORD, stream, event);
}

static int event_record_with_flags(void* event, void* stream, unsigned flags) {
  return log_order(cuda.cudaEventRecordWithFlags(event, stream, flags), RECORD, stream, event);
}

static int event_query(void* event) {
  const uint64_t asked_at = now();
  const int result = cuda.cudaEventQuery(event);
  const uint64_t answered_by = now();
  lock_ring();
  struct answers* row = row_for((uintptr_t)event);
  if (row->event == (uintptr_t)event && row->recorded_at <= asked_at) {
    if (result == NOT_READY) row->unready_at = asked_at;
    if (result == 0 && !row->ready_by) row->ready_by = answered_by;
  }
  unlock_ring();
  return result;
}

static int stream_wait_event(void* stream, void* event, unsigned flags) {
  return log_order(cuda.cudaStreamWaitEvent(stream, event, flags), WAIT, stream, event);
}

static int stream_synchronize(void* stream) {
  begin_wait(STREAM_SYNC, stream, NULL);
  return end_wait(cuda.cudaStreamSynchronize(stream));
}

static int event_synchronize(void* event) {
  begin_wait(EVENT_SYNC, NULL, event);
  return end_wait(cuda.cudaEventSynchronize(event));
}

static int device_synchronize(void) {
  begin_wait(DEVICE_SYNC, NULL, NULL);
  return end_wait(cuda.cudaDeviceSynchronize());
}

static int free_memory(void* address) {
  begin_wait(FREE, NULL, NULL);
  return end_wait(cuda.cudaFree(address));
}

static bool is_pageable(const void* address) {
  // `cudaPointerAttributes` starts with the kind of memory, and has grown between CUDA's releases.
  struct {
    int type;
    void* rest[32];
  } attributes;
  return cuda.cudaPointerGetAttributes(&attributes, address) == 0 && attributes.type == 0;
}

// A copy to pageable memory returns only once it is done, so it is as good as a sync of its stream.
static int memcpy_async(void* to, const void* from, size_t size, int kind, void* stream) {
  if (kind == HOST_TO_DEVICE) {
    begin_wait(UPLOAD, stream, NULL);
  } else if (kind == DEVICE_TO_HOST && size > 0 && is_pageable(to)) {
    begin_wait(STREAM_SYNC, stream, NULL);
  } else {
    return cuda.cudaMemcpyAsync(to, from, size, kind, stream);
  }
  return end_wait(cuda.cudaMemcpyAsync(to, from, size, kind, stream));
}

#define IMPORT(name, wrapper) {#name, (void**)&cuda.name, (void*)wrapper}
static const struct import {
  const char* name;
  void** original;
  void* wrapper;  // NULL for a function that is only called from here.
} imports[] = {
    IMPORT(cudaGetDevice, NULL),
    IMPORT(cudaPointerGetAttributes, NULL),
    IMPORT(cudaEventRecord, event_record),
    IMPORT(cudaEventRecordWithFlags, event_record_with_flags),
    IMPORT(cudaEventQuery, event_query),
    IMPORT(cudaStreamWaitEvent, stream_wait_event),
    IMPORT(cudaStreamSynchronize, stream_synchronize),
    IMPORT(cudaEventSynchronize, event_synchronize),
    IMPORT(cudaDeviceSynchronize, device_synchronize),
    IMPORT(cudaMemcpyAsync, memcpy_async),
    IMPORT(cudaFree, free_memory),
};
enum { IMPORTS = sizeof imports / sizeof *imports };

// One place in a library where the loader has written the address of one of those functions.
struct slot {
  void** address;
  const struct import* import;
  bool is_read_only;
};
enum { MOST_SLOTS = 4096 };
static struct slot slots[MOST_SLOTS];
static int slot_count;

static const ElfW(Phdr) * segment(const struct dl_phdr_info* library, ElfW(Word) type) {
  for (int index = 0; index < library->dlpi_phnum; index++) {
    if (library->dlpi_phdr[index].p_type == type) return &library->dlpi_phdr[index];
  }
  return NULL;
}

static uintptr_t dynamic_value(const ElfW(Dyn) * dynamic, ElfW(Sxword) tag) {
  while (dynamic->d_tag != DT_NULL && dynamic->d_tag != tag) dynamic++;
  return dynamic->d_tag == tag ? dynamic->d_un.d_val : 0;
}

// The loader makes the addresses in the dynamic section absolute, unless the section is read-only.
static const void* dynamic_table(const struct dl_phdr_info* library, const ElfW(Dyn) * dynamic,
                                 ElfW(Sxword) tag) {
  const uintptr_t value = dynamic_value(dynamic, tag);
  return (const void*)(value < library->dlpi_addr ? library->dlpi_addr + value : value);
}

// torch's libraries and its extensions link c10. NCCL, cuBLAS and CUDA itself do not.
static bool links_c10(const ElfW(Dyn) * dynamic, const char* names) {
  for (; dynamic->d_tag != DT_NULL; dynamic++) {
    if (dynamic->d_tag == DT_NEEDED && !strncmp(names + dynamic->d_un.d_val, "libc10", 6)) {
      return true;
    }
  }
  return false;
}

static uintptr_t page_of(uintptr_t address) { return address - address % getpagesize(); }

// The loader protects the whole pages of this segment once it has filled them in.
static bool is_read_only(const struct dl_phdr_info* library, void** address) {
  const ElfW(Phdr)* protected = segment(library, PT_GNU_RELRO);
  if (!protected) return false;
  const uintptr_t start = library->dlpi_addr + protected->p_vaddr;
  const uintptr_t page = page_of((uintptr_t)address);
  return page_of(start) <= page && page < page_of(start + protected->p_memsz);
}

static void find_slots_among(const struct dl_phdr_info* library, const ElfW(Dyn) * dynamic,
                             ElfW(Sxword) table_tag, ElfW(Sxword) size_tag) {
  const ElfW(Rela)* relocations = dynamic_table(library, dynamic, table_tag);
  const size_t count = dynamic_value(dynamic, size_tag) / sizeof *relocations;
  const ElfW(Sym)* symbols = dynamic_table(library, dynamic, DT_SYMTAB);
  const char* names = dynamic_table(library, dynamic, DT_STRTAB);
  for (size_t index = 0; index < count; index++) {
    const ElfW(Sym)* symbol = &symbols[ELF64_R_SYM(relocations[index].r_info)];
    const char* name = names + symbol->st_name;
    if (symbol->st_shndx != SHN_UNDEF || strncmp(name, "cuda", 4)) continue;
    void** address = (void**)(library->dlpi_addr + relocations[index].r_offset);
    for (const struct import* import = imports; import < imports + IMPORTS; import++) {
      if (!strcmp(name, import->name) && slot_count < MOST_SLOTS) {
        slots[slot_count++] = (struct slot){address, import, is_read_only(library, address)};
      }
    }
  }
}

static int find_slots(struct dl_phdr_info* library, size_t size, void* unused) {
  const ElfW(Phdr)* dynamic_segment = segment(library, PT_DYNAMIC);
  if (!dynamic_segment) return 0;
  const ElfW(Dyn)* dynamic = (const void*)(library->dlpi_addr + dynamic_segment->p_vaddr);
  if (links_c10(dynamic, dynamic_table(library, dynamic, DT_STRTAB))) {
    find_slots_among(library, dynamic, DT_JMPREL, DT_PLTRELSZ);
    find_slots_among(library, dynamic, DT_RELA, DT_RELASZ);  // Used under -fno-plt.
  }
  return 0;
}

// Until a lazily bound function is first called, its slot leads back into the slot's own library.
static bool is_bound(const struct slot* slot) {
  Dl_info importer, exporter;
  return dladdr(slot->address, &importer) && dladdr(*slot->address, &exporter) &&
         importer.dli_fbase != exporter.dli_fbase;
}

static bool redirect(const struct slot* slot) {
  void* page = (void*)page_of((uintptr_t)slot->address);
  if (slot->is_read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return false;
  __atomic_store_n(slot->address, slot->import->wrapper, __ATOMIC_RELEASE);
  if (slot->is_read_only) mprotect(page, getpagesize(), PROT_READ);
  return true;
}

// Starts the log. Returns NULL, or the name of a function whose calls cannot be followed.
const char* follow(void) {
  dl_iterate_phdr(find_slots, NULL);
  for (const struct slot* slot = slots; slot < slots + slot_count; slot++) {
    if (!*slot->import->original && is_bound(slot)) *slot->import->original = *slot->address;
  }
  for (const struct import* import = imports; import < imports + IMPORTS; import++) {
    const bool is_optional = import->wrapper == (void*)event_record_with_flags;
    if (!*import->original && !is_optional) return import->name;
  }
  pthread_atfork(lock_ring, unlock_ring, unlock_ring);
  for (const struct slot* slot = slots; slot < slots + slot_count; slot++) {
    // An extension may use another copy of CUDA's runtime. Its calls must keep going there.
    const bool is_wrapped = slot->import->wrapper && *slot->address == *slot->import->original;
    if (is_wrapped && !redirect(slot)) return slot->import->name;
  }
  return NULL;
}
