// Hopper's wgmma. Each wave computes its own 16 rows, and only at the wait for their group: until then the
// sums are stale, and a write to an operand spoils them.
#include <string.h>

#include "matrix.h"
#include "sanitizer.h"

namespace emu {
namespace {

constexpr int kMaxColumns = 256;

// Rows of A or B in shared memory, 16 elements each, as the PTX ISA's "Matrix Descriptor Format" has them.
struct Operand {
  uint64_t descriptor;
  bool is_transposed;
  int first_row, rows;

  uint32_t field(int bit) const { return (descriptor >> bit & 0x3fff) << 4; }

  // Visits the offset of each 8 elements, with the row and the k of the first. They run along k, or in a
  // transposed operand along the rows.
  template <class Visit>
  void each_chunk(Visit visit) const {
    const uint32_t start = field(0), leading = field(16), stride = field(32);
    const int swizzle = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0, pitch = swizzle ? swizzle : 16;
    for (int row = first_row; row < first_row + rows; row += is_transposed ? 8 : 1) {
      for (int k = 0; k < 16; k += is_transposed ? 1 : 8) {
        const uint32_t offset =
            !is_transposed ? row % 8 * pitch + row / 8 * stride + k / 8 * (swizzle ? 16 : leading)
            : swizzle      ? k % 8 * pitch + k / 8 * stride + row * 2 % pitch + row * 2 / pitch * leading
                           : k % 8 * pitch + k / 8 * leading + row / 8 * stride;
        visit(uint32_t(swizzled(start + offset, swizzle)), row - first_row, k);
      }
    }
  }

  // As [k][row].
  void read(const char* shared, uint16_t* bits) const {
    each_chunk([&](uint32_t offset, int row, int k) {
      const uint16_t* chunk = reinterpret_cast<const uint16_t*>(shared + offset);
      if (is_transposed) return void(memcpy(bits + k * rows + row, chunk, 16));
      for (int i = 0; i < 8; ++i) bits[(k + i) * rows + row] = chunk[i];
    });
  }
};

Operand operand_a(const Wgmma& wgmma, const Lane* wave) {
  return {wgmma.a, wgmma.transposes_a, wave->id / 32 % 4 * 16, wgmma.a_registers ? 0 : 16};
}

Operand operand_b(const Wgmma& wgmma) { return {wgmma.b, wgmma.transposes_b, 0, wgmma.columns}; }

Product& product_of(const Lane& lane, uint32_t number) { return lane.work->products[number % kMaxProducts]; }

void compute(Machine& m, const Lane* wave, uint32_t number) {
  const Wgmma& wgmma = product_of(*wave, number).instruction;
  const int columns = wgmma.columns;
  using Floats = float __attribute__((vector_size(32)));
  alignas(Floats) float a[16][16], b[16 * kMaxColumns], product[16][8];
  uint16_t bits[16 * kMaxColumns];
  operand_a(wgmma, wave).read(m.shared, bits);
  for (int l = 0; wgmma.a_registers && l < 32; ++l) {
    const uint16_t* own = reinterpret_cast<const uint16_t*>(product_of(wave[l], number).a);
    for (int e = 0; e < 8; ++e) bits[Mma16x8x16::a(l, e).second * 16 + Mma16x8x16::a(l, e).first] = own[e];
  }
  widen(a[0], bits, 16 * 16, wgmma.is_bf16, false);
  operand_b(wgmma).read(m.shared, bits);
  widen(b, bits, 16 * columns, wgmma.is_bf16, false);
  float* sums[32];
  for (int l = 0; l < 32; ++l) sums[l] = product_of(wave[l], number).instruction.sums;
  for (int j = 0; j < columns; j += 8) {
    for (int i = 0; i < 16; ++i) {
      Floats sum = {};
#pragma GCC unroll 16
      for (int k = 0; k < 16; ++k) sum += a[k][i] * *reinterpret_cast<const Floats*>(b + k * columns + j);
      *reinterpret_cast<Floats*>(product[i]) = sum;
    }
    for (int l = 0; l < 32; ++l) {
#pragma GCC unroll 4
      for (int e = 0; e < 4; ++e) {
        const Place at = Mma16x8x16::d(l, e);
        float& sum = sums[l][j / 2 + e];
        sum = (wgmma.accumulates ? sum : 0) + product[at.first][at.second];
      }
    }
  }
}

void hold(Underway& work, const void* registers, int bytes, bool are_sums, int site) {
  const char *first = static_cast<const char*>(registers), *end = first + bytes;
  for (HeldRegisters* held = work.held; held < work.held + work.counts.held; ++held) {
    if (held->are_sums != are_sums || first < held->first || first > held->end) continue;
    if (end > held->end) held->end = end;
    return;
  }
  work.held[work.counts.held++] = {first, end, are_sums, site};
}

void hold_registers(Underway& work, const Product& product) {
  const Wgmma& wgmma = product.instruction;
  hold(work, wgmma.sums, wgmma.columns / 2 * sizeof(float), true, product.site);
  if (product.holds_a) hold(work, wgmma.a_registers, sizeof product.a, false, product.site);
}

}  // namespace

void issue_product(Machine& m, const Lane* wave) {
  const uint32_t number = wave->work->counts.end_product - 1;
  Product& product = product_of(*wave, number);
  const Wgmma& wgmma = product.instruction;
  for (int l = 1; l < 32; ++l) {
    const Wgmma& other = product_of(wave[l], number).instruction;
    if (other.a == wgmma.a && other.b == wgmma.b && other.columns == wgmma.columns) continue;
    report(m, kDivergence, wave[l].id, product.site, 0, "gives wgmma other matrices than thread %d does",
           wave->id);
  }
  if (m.sanitizer) product.time = tick(m);
  const Operand operands[] = {operand_a(wgmma, wave), operand_b(wgmma)};
  for (const Operand& operand : operands) {
    if (operand.descriptor >> 49 & 7) fail(m, "the emulator has no base offsets in wgmma's descriptors");
    operand.each_chunk([&](uint32_t offset, int, int) {
      if (offset + 16 > uint32_t(m.job.shared_bytes)) {
        report(m, kOutOfBounds, m.lane->id, product.site, 0,
               "reads 16 bytes at offset %u of shared memory, which has %d bytes", offset,
               m.job.shared_bytes);
      }
      if (m.sanitizer)
        start_async_read(m, access_now(m, product.site, Access::kProduct), m.shared + offset, 16);
    });
  }
}

void finish_products(Machine& m, const Lane* wave) {
  const Underway::Counts& counts = wave->work->counts;
  uint32_t number = counts.first_product;
  for (; number != counts.end_product; ++number) {
    const Product& product = product_of(*wave, number);
    if (counts.product_group - product.group <= wave->word) break;
    compute(m, wave, number);
    if (!m.sanitizer) continue;
    const Access own = access_now(m, product.site, Access::kProduct);
    const auto end_read = [&](uint32_t offset, int, int) {
      end_async_read(m, own, product.time, m.shared + offset, 16);
    };
    operand_a(product.instruction, wave).each_chunk(end_read);
    operand_b(product.instruction).each_chunk(end_read);
  }
  for (const Lane* lane = wave; lane < wave + 32; ++lane) {
    Underway& work = *lane->work;
    work.counts.first_product = number;
    work.counts.held = 0;
    for (uint32_t n = number; m.sanitizer && n != counts.end_product; ++n)
      hold_registers(work, product_of(*lane, n));
  }
}

void check_registers(Machine& m, Caller caller, const void* address, size_t size, bool writes) {
  const Underway& work = *m.lane->work;
  const char* first = static_cast<const char*>(address);
  for (const HeldRegisters* held = work.held; held < work.held + work.counts.held; ++held) {
    if (first >= held->end || first + size <= held->first || !(writes || held->are_sums)) continue;
    report(m, kRace, m.lane->id, site_of(m, caller), held->site,
           "%s the %s of a wgmma that it has not waited for", writes ? "writes" : "reads",
           held->are_sums ? "sums" : "operand");
  }
}

void begin_products() { meet_warpgroup(*running, KD_CALLER); }

// Any other A may be a temporary, whose place on the stack is used again where its registers would not be.
void pin_operands(const void* registers, int bytes) {
  Underway::Counts& counts = running->lane->work->counts;
  counts.first_pinned = static_cast<const char*>(registers);
  counts.end_pinned = counts.first_pinned + bytes;
}

void start_product(const Wgmma& wgmma) {
  Machine& m = *running;
  Underway& work = *m.lane->work;
  if (work.counts.end_product - work.counts.first_product == kMaxProducts) {
    fail(m, "thread %d has started %d wgmma instructions and waited for none", m.lane->id, kMaxProducts);
  }
  Product& product = product_of(*m.lane, work.counts.end_product++);
  const char* a = reinterpret_cast<const char*>(wgmma.a_registers);
  const bool is_pinned = a >= work.counts.first_pinned && a < work.counts.end_pinned;
  product = {wgmma, {}, is_pinned, site_of(m, KD_CALLER), work.counts.product_group};
  if (a) memcpy(product.a, a, sizeof product.a);
  if (m.sanitizer) {
    if (a) check_registers(m, KD_CALLER, a, sizeof product.a, false);
    hold_registers(work, product);
  }
  meet(m, State::kProduct, KD_CALLER);
}

void commit_products() { ++running->lane->work->counts.product_group; }

void wait_products(int pending) {
  Machine& m = *running;
  m.lane->word = pending;
  meet(m, State::kWaitProducts, KD_CALLER);
}

}  // namespace emu
