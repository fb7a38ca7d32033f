// The state of one launch. Clusters, most of them of one block, run one after another; the lanes of a cluster
// are fibers on one thread.
#pragma once

#include <stdint.h>

#include "cuda_state.h"
#include "emu/runtime.h"
#include "fiber.h"
#include "underway.h"

#define KD_EXPORT extern "C" __attribute__((visibility("default")))

namespace emu {

constexpr int kMaxThreads = 1024, kMaxCluster = 16, kMaxLanes = kMaxThreads * kMaxCluster;
constexpr int kBarriersPerBlock = 128, kMaxTransfers = 1 << 16;
constexpr int kNamedBarriers = 16 + kMaxThreads / 128;  // A block's own, then one for each warpgroup.
constexpr size_t kMaxShared = 256 << 10, kMaxParams = 32 << 10, kStackBytes = 256 << 10;
constexpr size_t kSharedGuard = 1 << 20;  // Closed memory on both sides of shared memory.
constexpr uint8_t kPoison = 0xff;         // NaN in every float type.

// These two are mirrored in abi.py.
struct Job {
  void (*kernel)(const void* params);
  int32_t grid[3];
  int32_t threads, shared_bytes, wave_size, flushes_subnormals, cluster, min_blocks, shared_limit;
};

enum Status : int32_t { kFinished, kPaused, kFailed };

// What a lane is doing. From kSyncWave on, it waits for the rest of its wave.
enum class State : uint8_t {
  kUnstarted,
  kReady,
  kReturned,
  kBlocked,  // Until a word changes.
  kSyncBlock,
  kAmong,  // Some lanes of its wave, as masks.cpp decides.
  kSyncWave,
  kShuffle,
  kBallot,
  kNamedBarrier,
  kLoadMatrix,
  kStoreMatrix,
  kMatrix,
  kProduct,
  kWaitProducts
};

struct Lane {
  Fiber fiber;
  State state;
  int id, index;  // In its block, and in its cluster.
  // The operands of the wave operation that the lane waits in. The last lane to arrive does all the work.
  int selector;
  uint32_t word;
  uint64_t result;
  void* output;
  const void* inputs[2];
  Underway* work;
  // What a blocked lane waits for.
  const uint32_t* watched;
  uint32_t seen;
  const Barrier* awaited;
};

// What only Hopper's instructions touch.
struct Cluster {
  bool is_used;
  int barrier_count, transfer_count;
  Transfer* free;
  Barrier barrier;
  struct {
    Barrier named[kNamedBarriers];
    uint32_t free_registers;
  } blocks[kMaxCluster];
  Barrier barriers[kBarriersPerBlock * kMaxCluster];
  Transfer transfers[kMaxTransfers];
};

// Address space that grows with the launches, and is never given back.
struct Reserve {
  char* memory;
  size_t bytes;
};

struct Inspection;
struct Sanitizer;

struct Machine {
  Job job;
  Sanitizer* sanitizer;  // Null in a plain launch.
  size_t params_bytes;
  volatile bool in_fiber;
  Lane* lane;  // The one that runs. The next three are of its block.
  int32_t block[3], rank;
  char* shared;
  char* first_shared;
  int block_lanes, lane_count;  // Of a block and of a cluster, in whole waves.
  int live_lanes;
  Reserve stacks, sanitizer_memory, clocks;
  int usable_stacks;
  int first_stack;  // The one that lane 0 took over from the block before; its owner gets stack 0.
  Fiber host;
  Fiber paused;
  Status status;
  int steps;
  double pause_at;
  char message[512];
  CudaState cuda;
  Lane lanes[kMaxLanes];
  alignas(64) char params[kMaxParams];
  alignas(64) char signal_stack[128 << 10];
  Cluster cluster;
};

// Null except while this thread runs a launch.
inline thread_local Machine* running;

inline bool is_local(const Machine& m, const void* address) {
  return uintptr_t(address) - uintptr_t(m.stacks.memory) < m.stacks.bytes;
}

constexpr size_t kSharedPitch = kMaxShared + kSharedGuard;

inline char* shared_of(const Machine& m, int rank) { return m.first_shared + rank * kSharedPitch; }

// Both are for an address in the shared memory of any block.
inline int rank_of(const Machine& m, const void* shared) {
  return (static_cast<const char*>(shared) - m.first_shared) / kSharedPitch;
}
inline uint32_t offset_of(const Machine& m, const void* shared) {
  return (static_cast<const char*>(shared) - m.first_shared) % kSharedPitch;
}

// TMA and wgmma move each 16 bytes within a span of `bytes`, by the bits of the address above 128.
inline uintptr_t swizzled(uintptr_t address, int bytes) {
  return bytes ? address ^ (address >> 3 & (bytes - 16)) : address;
}

const char* describe(State state);

// Zeros that cost nothing until they are touched, or null.
char* reserve(size_t bytes, int protection);

// Runs the fibers until they leave, with crashes and interrupts caught.
void run_guarded(Machine& m, bool is_main_thread);

// Goes back to the caller of `run_guarded`. Only a paused launch returns from here.
void leave(Machine& m, Status status);

// Suspends the running lane until its wave or block has met.
void wait_in(Machine& m, State state);

// Suspends the running lane until `word` changes. A deadlock is told in terms of `barrier`.
void block_on(Machine& m, const uint32_t& word, const Barrier* barrier);

// Makes `lane` the one that runs.
void enter(Machine& m, Lane& lane);

// Ends the launch with a message that also names the block.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(Machine& m, const char* format, ...);

// Carries out the operation in which all the live lanes of a wave wait.
void execute(Machine& m, State state, Lane* wave, int lanes);
void multiply(Machine& m, Lane* wave);
void issue_product(Machine& m, const Lane* wave);
void finish_products(Machine& m, const Lane* wave);

// Carries out the first of these loads.
void land(Machine& m, Transfers& list);
void require_landed(Machine& m, const Barrier& barrier, const char* action);
[[noreturn]] void report_deadlock(Machine& m);

}  // namespace emu
