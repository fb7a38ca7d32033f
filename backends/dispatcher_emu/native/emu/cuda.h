// What CUDA source needs of the emulator, beside runtime.h.
#pragma once

#pragma GCC visibility push(default)
namespace emu {

// The first three arguments are the fields of kd::Lanes. `step` is the operand that `source` was made from.
unsigned shuffle_among(unsigned long long mask, int bits, int line, unsigned word, int source, int step,
                       int width);
unsigned long long ballot_among(unsigned long long mask, int bits, int line, bool condition);
void sync_among(unsigned long long mask, int bits, int line);

// The place of a `__shared__` variable, which `key` stands for. The block's variables may take `limit` bytes.
void* shared_variable(const void* key, const char* name, int bytes, int limit);

int print(const char* format, ...);
[[noreturn]] void fail_assertion(const char* condition, const char* file, int line);

}  // namespace emu
#pragma GCC visibility pop

#ifdef KD_EMULATED
namespace emu {

// What shared_variables.py makes of a declaration. Each has a `Key` of its own.
template <class T, class Key>
T& static_shared(const char* name) {
  static char key;
  return *static_cast<T*>(shared_variable(&key, name, sizeof(T), KD_NVIDIA ? 48 << 10 : 1 << 30));
}

template <class T, class Key>
T& extern_shared(const char*) {
  return *reinterpret_cast<T*>(shared_memory());
}

// A compiler sees through a plain reference, but not through a member that a structured binding names.
template <class T>
struct Indirect {
  T& variable;
};
template <class T>
Indirect(T&) -> Indirect<T>;

}  // namespace emu
#endif
