// The state of a sanitized launch. Nothing here allocates, because a signal may suspend a lane anywhere.
#pragma once

#include "machine.h"

namespace emu {

constexpr int kMaxSites = 1 << 14, kMaxFrames = 16, kMaxInstructions = 1 << 18, kWatches = 16;
constexpr size_t kChunkBytes = 16 << 10, kMaxChunks = 1 << 20, kFlags = 1 << 10, kMaxGuesses = 64;

// These five are mirrored in abi.py.
enum Fault : int32_t {
  kNoFault,
  kOutOfBounds,
  kMisaligned,
  kUnwritten,
  kRace,
  kDivergence,
  kDeadlock,
  kWaveSize
};

struct Region {
  uintptr_t first, end;
  const char* name;
  int32_t poison = -1;  // Of an output whose old values mean nothing: each byte until it is written.
};

// Only lanes in one phase of an instruction can conflict.
struct BankRule {
  int32_t banks;
  uint8_t phase_of_lane[64];
};

// One chain of calls that ends in one access or meeting.
struct Site {
  uint32_t frames[kMaxFrames];  // Return addresses within the kernel's library, innermost first, then zeros.
  int32_t width, writes;
  uint64_t instructions, cycles, conflicts;
  int32_t ways;
};

struct Inspection {
  Region image;
  const Region* regions;
  int32_t region_count;  // Negative where the buffers are not known.
  BankRule rules[2][5];  // By whether it writes, and by log2 of its width.
  // The results. Site 0 stands for none.
  Fault fault;
  int32_t thread, site, other_site;
  int32_t block[3];
  int32_t site_count;
  const Site* sites;
};

struct Access {
  enum Kind : uint32_t {
    kPlain,
    kAtomic,
    kOfWave,   // A read that is over for all lanes of its wave when one of them goes on.
    kProduct,  // Such a read by wgmma. From here on, they go through the asynchronous proxy.
    kBoxRead,
    kTransfer  // A write that ends at an mbarrier, whose number is `lane`.
  };
  uint32_t time;
  uint32_t site : 14, lane : 14;
  Kind kind : 3;
  uint32_t in_flight : 1;

  bool is_of_wave() const { return kind == kOfWave || kind == kProduct; }
  bool is_async() const { return kind >= kProduct; }
};

// One byte of memory. Of the readers that nothing orders, the first and the last stand for all. Atomics do
// not race with each other either, so they count among the readers. An exchange may be the first write too.
struct Shadow {
  Access write, reads[2];
};

// The shadow of kChunkBytes of global memory: a plane for each member of `Shadow`, with cells as wide as the
// narrowest access so far.
struct Chunk {
  uintptr_t number;
  Access* planes;
  Chunk* previous;
  int cell_log2, used_planes;
};

struct History {
  Chunk* last_chunk;
  size_t chunk_count, clusters, starts_bytes, published_bytes;
  uint32_t* starts;     // The time of each cluster so far.
  uint32_t* published;  // For each of their lanes, the time up to which a fence and then an atomic passed its
                        // accesses on.
};

// Bytes that the running lane may have changed since it touched them.
struct Watch {
  const char* address;
  uint16_t size, site;
  Access rival;  // Set for a write that races with this one unless the value stays.
  uint8_t before[16];
};

// The accesses of a wave's lanes that the hardware would issue together.
struct WaveAccess {
  int next, site;
  uint64_t lanes;
  uint32_t offsets[64];
};

struct Clocks {
  char* memory;
  Clock *of_lane[kMaxLanes], *free;
  int made;
  uint64_t serial, joined[2];  // The serial numbers of the last two clocks that were joined,
  Clock* join;                 // and their join.
  Clock* fenced[2];            // What this cluster's fences cover: all of them, and those for the device.
  // What the atomics on a place have passed on, and when last, by a hash of its address.
  struct {
    Clock* clock;
    uint32_t time;
  } flags[kFlags];
};

struct Sanitizer {
  Inspection* report;
  // The clock ticks at every barrier. An access before a barrier has a time below that barrier's.
  uint32_t clock, cluster_start, block_barriers[kMaxCluster], wave_barriers[kMaxLanes / 32];
  Clocks clocks;
  History history;
  uint64_t turn;  // Changes whenever another lane runs.
  uint16_t waits_at[kMaxLanes];
  int watch_count, instruction_count;
  Watch watches[kWatches];
  uint32_t guesses[kMaxGuesses];  // The code of plain reads that may be stale.
  uint16_t site_table[2 * kMaxSites];
  Site sites[kMaxSites];
  struct {
    int first, current;
    uint64_t turn;
  } cursors[kMaxSites];
  Shadow shadow[kMaxCluster][kMaxShared];
  Chunk chunks[kMaxChunks];
  WaveAccess instructions[kMaxInstructions];
};

// The kernel's frame, as seen from a function that it has called.
struct Caller {
  void* address;
  void* const* frame;
};
#define KD_CALLER \
  (emu::Caller{__builtin_return_address(0), *static_cast<void* const**>(__builtin_frame_address(0))})

enum class Touch { kRead, kWrite, kAtomicRead, kAtomicWrite, kExchange, kMatrixRead, kMatrixWrite, kCopy };

inline bool writes(Touch touch) {
  return touch != Touch::kRead && touch != Touch::kAtomicRead && touch != Touch::kMatrixRead;
}

// primitives.cpp and barriers.cpp. These serve plain launches too.
void meet(Machine& m, State state, Caller caller);
void meet_warpgroup(Machine& m, Caller caller);
void require_in_shared(Machine& m, Caller caller, const void* address, int bytes, int alignment,
                       const char* what);
Barrier& barrier_at(Machine& m, Caller caller, const void* own_address, int rank);

// sanitizer.cpp. In a plain launch every site is 0, and a report is a failure with no line.
bool begin_inspection(Machine& m, Inspection* report);
void begin_cluster_inspection(Machine& m);
int site_of(Machine& m, Caller caller, int width = 0, bool writes = false);
int intern(Machine& m, const Site& site);
[[noreturn]] __attribute__((format(printf, 6, 7))) void report(Machine& m, Fault fault, int thread, int site,
                                                               int other_site, const char* format, ...);
void check_access(Machine& m, Caller caller, const void* address, size_t size, Touch touch);
void check_global_bounds(Machine& m, Caller caller, const void* address, size_t size, Touch touch);
Region nearest_region(const Machine& m, uintptr_t address);
void check_alignment(Machine& m, Caller caller, const void* address, size_t alignment);
void check_meeting(Machine& m, const Lane* lanes, int count, bool is_block);

// races.cpp
void touch_bytes(Machine& m, int site, const char* address, int size, Touch touch);
Access access_now(const Machine& m, int site, Access::Kind kind);
bool is_ordered(const Machine& m, Access access);
void start_transfer(Machine& m, const Transfer& transfer, int barrier);
void land_copy(Machine& m, const char* shared, int bytes);
void start_async_read(Machine& m, Access own, const char* shared, int bytes);
void end_async_read(Machine& m, Access own, uint32_t start, const char* shared, int bytes);
void settle_watches(Machine& m);
uint32_t tick(Machine& m);  // Gives a time above that of all accesses so far.

// global.cpp
Chunk& chunk_at(Machine& m, uintptr_t address, int cell_log2);
bool begin_history(Machine& m);
void drop_history(Sanitizer& s);
void note_cluster(Machine& m);
uint32_t* published_times(Machine& m);  // Of the running cluster.
bool was_published(const Machine& m, Access access);
void find_block(const Machine& m, Access access, int32_t* block);

// clocks.cpp
void release_flag(Machine& m, const void* address);
void acquire_flag(Machine& m, const void* address);
size_t bytes_for_clocks(const Machine& m);
void forget_clocks(Machine& m);
void release(Machine& m, Clock*& place);
void acquire(Machine& m, Clock* clock);
void complete_clocks(Machine& m, Barrier& barrier);
void drop_clocks(Machine& m, Barrier& barrier);
void share_clocks(Machine& m, const Lane* lanes, int count);
bool covers(const Machine& m, Clock* clock, Access access, bool fenced = false);

// masks.cpp
Lane* advance_masked(Machine& m, Lane* wave, int lanes);
void check_narrow_masks(Machine& m);

// shared_variables.cpp. The variable, or the shared memory of the launch, that an address is meant for.
Region shared_region_near(const Machine& m, uintptr_t address);

// wgmma.cpp
void check_registers(Machine& m, Caller caller, const void* address, size_t size, bool writes);

// banks.cpp
void note_banks(Machine& m, int site, uint32_t offset);
void count_conflicts(Machine& m);

}  // namespace emu
