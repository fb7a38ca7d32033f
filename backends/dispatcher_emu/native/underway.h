// Asynchronous work that has been started, and the barriers at which it ends.
#pragma once

#include <stdint.h>

#include "emu/hopper.h"

namespace emu {

constexpr int kMaxCopies = 512, kMaxProducts = 256;  // Of one lane, at once.

// Of cp.async.
struct Copy {
  char* shared;
  uint32_t group;
  uint8_t data[16];
};

// Mirrored in tensor_map.py. The axes are outermost first.
struct TensorMap {
  char* first;
  int32_t axes, element_bytes, swizzle_bytes;
  int32_t shape[5], box[5];
  int64_t strides[5];  // In bytes.
};

// A box that TMA loads or stores. With no map, a word on its way to a block of the cluster, floats on
// theirs to `sums`, or bytes from `source`.
struct Transfer {
  Transfer* next;
  char* shared;
  const TensorMap* map;
  int32_t indices[5], bytes, site;
  uint32_t word, group, time;
  float* sums;
  const void* source;
};

struct Transfers {
  Transfer *first, *last;
};

struct Product {
  Wgmma instruction;
  uint32_t a[4];
  bool holds_a;  // Whether A's registers must keep their values.
  int site;
  uint32_t group, time;
};

// Registers that a product under way adds to, or only reads.
struct HeldRegisters {
  const char *first, *end;
  bool are_sums;
  int site;
};

// What one lane has started. It lives on the lane's stack, and the arrays start undefined.
struct Underway {
  struct Counts {
    uint32_t first_copy, end_copy, copy_group;           // Of a ring.
    uint32_t first_product, end_product, product_group;  // Likewise.
    uint32_t store_group;
    Transfers stores;
    int held, registers;
    uint32_t announced, awaited;  // Phases of the cluster's barrier.
    const char *first_pinned, *end_pinned;
  } counts = {};
  Copy copies[kMaxCopies];
  Product products[kMaxProducts];
  HeldRegisters held[2 * kMaxProducts];
};

struct Clock;

// An mbarrier, a named barrier, or that of the cluster.
struct Barrier {
  uint32_t version;  // Changes when those who wait should look again.
  uint32_t phase;
  int arrivals, missing;
  Clock *released, *completed;  // What the arrivals knew: all so far, and those of the phases that are over.
  // The rest is for an mbarrier.
  const char* address;
  int expected_bytes, started_bytes;
  Transfers transfers;
  int init_lane, init_site;
  uint32_t init_time;
  uint32_t published_by;  // The count of cluster barriers after which all blocks see it; 0 for none.
  struct {
    uint32_t time;
    int site;
  } passes[32];  // The last wait of each wave that ended in this phase.
};

}  // namespace emu
