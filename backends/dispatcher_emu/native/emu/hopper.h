// What Hopper's primitives see of the emulator.
#pragma once

#pragma GCC visibility push(default)
namespace emu {

void init_barrier(void* barrier, int arrivals);
void publish_barriers();
void arrive(void* barrier, int bytes);
void wait_parity(void* barrier, unsigned parity);
void named_barrier(int id, int threads, bool waits);
void announce_block();
void await_blocks();
void set_registers(int count, bool grows);

bool elect();
void stmatrix(void* row, const unsigned* words);
void fence_proxy();

// The indices are outermost first.
void load_box(void* shared, const void* map, void* barrier, const int* indices, int axes);
void store_box(const void* shared, const void* map, const int* indices, int axes);
void load_range(void* shared, const void* global, int bytes, void* barrier);
void add_range(float* global, const void* shared, int bytes);
void commit_stores();
void wait_stores(int pending);
void send(int rank, void* slot, unsigned word, void* barrier);

// One wgmma, m64nNk16.
struct Wgmma {
  float* sums;
  int columns;
  bool is_bf16, accumulates, transposes_a, transposes_b;
  const unsigned* a_registers;  // Null where `a` describes shared memory.
  unsigned long long a, b;
};

void begin_products();
void pin_operands(const void* registers, int bytes);
void start_product(const Wgmma& instruction);
void commit_products();
void wait_products(int pending);

}  // namespace emu
#pragma GCC visibility pop
