// The state of one launch. Blocks run one after another; the lanes of a block are fibers on one thread.
#pragma once

#include <stdint.h>

#include "emu/runtime.h"
#include "fiber.h"

#define KD_EXPORT extern "C" __attribute__((visibility("default")))

namespace emu {

constexpr int kMaxThreads = 1024;
constexpr int kMaxCopies = 512;  // Of one lane, under way at once.
constexpr size_t kMaxShared = 256 << 10, kMaxParams = 32 << 10, kStackBytes = 256 << 10;
constexpr size_t kSharedGuard = 1 << 20;  // Closed memory on both sides of shared memory.
constexpr uint8_t kPoison = 0xff;         // NaN in every float type.

// These two are mirrored in abi.py.
struct Job {
  void (*kernel)(const void* params);
  int32_t grid[3];
  int32_t threads, shared_bytes, wave_size, flushes_subnormals;
};

enum Status : int32_t { kFinished, kPaused, kFailed };

// What a lane is doing. From kSyncWave on, it waits for the rest of its wave.
enum class State : uint8_t {
  kUnstarted,
  kReady,
  kReturned,
  kSyncBlock,
  kSyncWave,
  kShuffle,
  kBallot,
  kLoadMatrix,
  kMatrix
};

struct Copy {
  void* shared;
  uint32_t group;
  uint8_t data[16];
};

struct Lane {
  Fiber fiber;
  State state;
  int id;
  // The operands of the wave operation that the lane waits in. The last lane to arrive does all the work.
  int selector;
  uint32_t word;
  uint64_t result;
  void* output;
  const void* inputs[2];
  // Asynchronous copies that have not landed: [first_copy, end_copy) of a ring.
  uint32_t first_copy, end_copy, open_group;
};

struct Inspection;
struct Sanitizer;

struct Machine {
  Job job;
  Sanitizer* sanitizer;  // Null in a plain launch.
  Sanitizer* sanitizer_memory;
  size_t params_bytes;
  volatile bool in_fiber;
  Lane* lane;  // The one that runs.
  int32_t block[3];
  char* shared;
  char* stacks;
  int usable_stacks;
  int first_stack;  // The one that lane 0 took over from the block before; its owner gets stack 0.
  Fiber host;
  Fiber paused;
  Status status;
  int steps;
  double pause_at;
  char message[512];
  Lane lanes[kMaxThreads];
  alignas(64) char params[kMaxParams];
  alignas(64) char signal_stack[128 << 10];
  Copy copies[kMaxThreads][kMaxCopies];
};

// Null except while this thread runs a launch.
inline thread_local Machine* running;

inline bool is_local(const Machine& m, const void* address) {
  return uintptr_t(address) - uintptr_t(m.stacks) < kMaxThreads * kStackBytes;
}

const char* describe(State state);

// Runs the fibers until they leave, with crashes and interrupts caught.
void run_guarded(Machine& m, bool is_main_thread);

// Goes back to the caller of `run_guarded`. Only a paused launch returns from here.
void leave(Machine& m, Status status);

// Suspends the running lane until its wave or block has met.
void wait_in(Machine& m, State state);

// Ends the launch with a message that also names the block.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(Machine& m, const char* format, ...);

// Carries out the operation in which all the live lanes of a wave wait.
void execute(Machine& m, State state, Lane* wave, int lanes);
void multiply(Machine& m, Lane* wave);

}  // namespace emu
