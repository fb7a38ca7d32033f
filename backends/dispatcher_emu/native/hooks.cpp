// What the compiler's instrumentation calls. The linker's --wrap gives the names their prefix, so that they
// cannot clash with a real sanitizer in the process.
#include <string.h>

#include "sanitizer.h"

namespace emu {
namespace {

inline void hook(Caller caller, const void* address, size_t size, Touch touch) {
  if (!running) return;  // A variable is being initialised as the kernel loads.
  Machine& m = *running;
  if (!is_local(m, address)) return check_access(m, caller, address, size, touch);
  if (m.lane->work->counts.held) check_registers(m, caller, address, size, writes(touch));
}

// The records that both compilers pass to UBSan's handlers.
struct SourceLocation {
  const char* file;
  uint32_t line, column;
};
struct TypeDescriptor {
  uint16_t kind, info;
  char name[1];
};
struct TypeMismatch {
  SourceLocation location;
  const TypeDescriptor* type;
  uint8_t log2_alignment;
};
struct BadIndex {
  SourceLocation location;
  const TypeDescriptor *array, *index;
};

}  // namespace

#define KD_HOOKS(suffix, size, ...)                                                          \
  KD_EXPORT void __wrap___asan_load##suffix##_noabort(const void* address, ##__VA_ARGS__) {  \
    hook(KD_CALLER, address, size, Touch::kRead);                                            \
  }                                                                                          \
  KD_EXPORT void __wrap___asan_store##suffix##_noabort(const void* address, ##__VA_ARGS__) { \
    hook(KD_CALLER, address, size, Touch::kWrite);                                           \
  }
KD_HOOKS(1, 1)
KD_HOOKS(2, 2)
KD_HOOKS(4, 4)
KD_HOOKS(8, 8)
KD_HOOKS(16, 16)
KD_HOOKS(N, size, size_t size)

// Clang copies every struct through these.
KD_EXPORT void* __wrap_memmove(void* to, const void* from, size_t size) {
  hook(KD_CALLER, from, size, Touch::kRead);
  hook(KD_CALLER, to, size, Touch::kWrite);
  return memmove(to, from, size);
}
KD_EXPORT void* __wrap_memcpy(void* to, const void* from, size_t size) {
  hook(KD_CALLER, from, size, Touch::kRead);
  hook(KD_CALLER, to, size, Touch::kWrite);
  return memmove(to, from, size);
}
KD_EXPORT void* __wrap_memset(void* to, int value, size_t size) {
  hook(KD_CALLER, to, size, Touch::kWrite);
  return memset(to, value, size);
}

KD_EXPORT void __wrap___asan_handle_no_return() {}
KD_EXPORT void __wrap___asan_before_dynamic_init(const char*) {}
KD_EXPORT void __wrap___asan_after_dynamic_init() {}

KD_EXPORT void __wrap___ubsan_handle_type_mismatch_v1(const TypeMismatch* mismatch, const void* address) {
  check_alignment(*running, KD_CALLER, address, size_t(1) << mismatch->log2_alignment);
}

KD_EXPORT void __wrap___ubsan_handle_missing_return(const SourceLocation*) {
  Machine& m = *running;
  report(m, kUnwritten, m.lane->id, site_of(m, KD_CALLER), 0, "leaves a function with no value to return");
}

KD_EXPORT void __wrap___ubsan_handle_out_of_bounds(const BadIndex* bad, intptr_t index) {
  Machine& m = *running;
  // Bit 0 of an integer's info is its signedness, and the rest is log2 of its bits.
  const int spare = bad->index->info & 1 ? 64 - (1 << (bad->index->info >> 1)) : 0;
  report(m, kOutOfBounds, m.lane->id, site_of(m, KD_CALLER), 0, "takes element %lld of an array of type %s",
         static_cast<long long>(uint64_t(index) << spare) >> spare, bad->array->name);
}

}  // namespace emu
