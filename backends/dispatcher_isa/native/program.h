// What Python hands to the executor, and gets back. abi.py mirrors it.
#pragma once

#include "lane_math.h"

namespace isa {

// All registers have one numbering: scalar ones, then vector ones, then accumulation ones.
constexpr int kTtmp = 108, kM0 = 124, kExec = 126, kIndexMode = 129;
constexpr int kVector = 256, kRegisters = 768, kConstant = kRegisters;

enum Conversion : u8 { kWhole, kField, kHalf, kLaneMask };

// A source is (word << left >> right & mask) ^ flip, with an arithmetic shift.
// A result is (value << left & mask) | (old & keep). Of 64 bits, this is about the upper word.
struct Operand {
  u64 constant;
  u32 mask, flip, keep;
  u16 index;
  u8 words;  // 0 where there is no such operand.
  Conversion conversion;
  u8 left, right;
};

enum Kind : u8 {
  kNothing,
  kAlu,
  kLoad,
  kLoadToLds,
  kStore,
  kAtomic,
  kMatrix,
  kWait,
  kBranch,
  kCall,
  kBarrier,
  kEnd,
  kTrap
};
enum Space : u8 { kGlobal, kLds, kScratch, kFlat, kBuffer, kScalar };
enum Queue : u8 { kVectorQueue, kLdsQueue, kScalarQueue, kQueues };
enum Flag : u16 {
  kUniform = 1,    // One value for the whole wave.
  kPaired = 2,     // The next step belongs to it, and reads before this one writes.
  kAllLanes = 4,   // It ignores EXEC.
  kClamp = 8,      // To [0, 1].
  kPermuted = 16,  // Its first source comes from the lanes in `from`. A load transposes.
  kSignal = 32,
  kAwait = 64,
  kIfZero = 128,
  kBfloat = 256,
  kSetsExec = 512,  // To its first result.
  kSigned = 1024,
  kTwoPieces = 2048,
};

// An instruction, or one half of a packed or dual one.
struct Step {
  Kind kind;
  Space space;
  u8 queues;  // A bit for each that it joins.
  u8 bytes;   // Of one access.
  u16 flags;
  u16 function;
  i32 numbers[4];  // Offsets, a matrix's shape, a branch's distance, a wait's counts, or which operands M0
                   // indexes.
  u64 disabled;    // Lanes that it does not write.
  Operand results[3], sources[4];
  u8 from[64];  // 64 and above give zero.
};

struct Region {
  u64 first, end, is_writable;
};

struct Job {
  const Step* steps;
  const u32* offsets;  // Of each step, in the code.
  const i32* step_at;  // For each word of the code; -1 inside an instruction.
  u64* executed;       // For each step.
  const Region* regions;
  const u32* scalars;  // At launch.
  u64 code_address;
  u32 code_words, entry, region_count, vector_registers;
  u32 grid[3], block[3];
  i32 block_id_at[3];  // Scalar registers; -1 for none.
  u32 wave_size, lds_bytes, scratch_bytes;
  u32 rdna;  // The generation; 0 on CDNA.
  u32 flushes_subnormals;
  u32 thread_id_registers;  // One for each axis, from v0 on. With 0, all three are packed into v0.
};

enum Problem : u32 {
  kNoProblem,
  kNotWaited,
  kOutsideBuffers,
  kOutsideLds,
  kOutsideScratch,
  kMisaligned,
  kRace,
  kPartialMatrix,
  kDeadlock,
  kOutsideCode,
  kTrapped,
};

struct Fault {
  Problem problem;
  u32 block[3], wave, lane, step;
  u32 other_wave, other_step;
  u64 place;  // An address or a register.
};

}  // namespace isa
