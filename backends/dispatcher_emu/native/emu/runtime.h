// What a kernel sees of the emulator. Every kernel parses this file, so it includes nothing; the functions
// live in a library that is compiled once.
#pragma once

// Inlining and unrolling are left to the compiler: forcing them multiplies the time to compile.
#define KD_DEVICE inline
#define KD_UNROLL
#define KD_NO_UNROLL
#define KD_KERNEL(name) \
  KD_CHECK_PARAMS extern "C" __attribute__((visibility("default"))) void name(const Params& p)

#pragma GCC visibility push(default)
namespace emu {

// Constant for as long as a lane runs.
__attribute__((const)) int thread_id();
__attribute__((const)) int block_id(int axis);
__attribute__((const)) int grid_size(int axis);
__attribute__((const)) char* shared_memory();

void sync_block();
void sync_wave();
unsigned shuffle(unsigned word, int source);
unsigned long long ballot(bool condition);

// No other lane runs between these two, so together they make any read-modify-write.
unsigned long long atomic_load(const void* address, int bytes);
void atomic_store(void* address, int bytes, unsigned long long bits);
// Unlike those two, it may be the first to write a place.
unsigned long long atomic_exchange(void* address, int bytes, unsigned long long bits);
// Lets the others run until one has changed that word. A lane that only spins would never give way.
void await_change(const int* address);
void allow_stale_read(const void* address);
void fence(bool whole_device);

void copy_async(void* shared, const void* global, int valid);
void commit_copies();
void wait_copies(int pending);

enum class Instruction { kMma16x8x16, kMfma32x32x8, kMfma16x16x16, kWmmaRdna3, kWmmaRdna4 };

// d += a * b, each being this lane's registers.
void matrix(Instruction instruction, bool is_bf16, float* d, const unsigned* a, const unsigned* b);
// The same with two signed bytes in place of each 16-bit element.
void byte_matrix(Instruction instruction, int* d, const unsigned* a, const unsigned* b);
void ldmatrix(unsigned* words, const void* row, bool transposed);
// The exchange of CDNA4's ds_read_b64_tr_b16, on the two words that each lane has read.
void transpose_runs(unsigned* words, const unsigned* read);

#ifndef __F16C__
__attribute__((const)) float half_to_float(unsigned short bits);
__attribute__((const)) unsigned short float_to_half(float x);
#endif

}  // namespace emu
#pragma GCC visibility pop

#ifdef __F16C__
namespace emu {

inline float half_to_float(unsigned short bits) {
  float x;
  asm("vmovd %1, %0; vcvtph2ps %0, %0" : "=x"(x) : "r"(unsigned(bits)));
  return x;
}

inline unsigned short float_to_half(float x) {
  unsigned bits;
  asm("vcvtps2ph $0, %1, %1; vmovd %1, %0" : "=r"(bits), "+x"(x));
  return bits;
}

}  // namespace emu
#endif
