// The matrix instructions, d[i][j] += a[i][k] * b[k][j], in the lane layouts of the vendors' manuals.
#include <string.h>

#include "machine.h"
#include "matrix.h"
#include "wmma.h"

namespace emu {
namespace {

template <int kSize>
struct Mfma {
  static constexpr int kM = kSize, kN = kSize, kK = 256 / kSize, kLanes = 64, kCopies = 1;
  static Place a(int l, int e) { return {l % kSize, l / kSize * 4 + e}; }
  static Place b(int l, int e) { return a(l, e); }
  static Place d(int l, int e) { return {e / 4 * 8 + l / kSize * 4 + e % 4, l % kSize}; }
};

struct WmmaRdna3 {
  static constexpr int kM = 16, kN = 16, kK = 16, kLanes = 32, kCopies = 2;
  static Place a(int l, int e) { return {l % 16, e}; }
  static Place b(int l, int e) { return a(l, e); }
  static Place d(int l, int e) { return {2 * e + l / 16, l % 16}; }
};

struct WmmaRdna4 {
  static constexpr int kM = 16, kN = 16, kK = 16, kLanes = 32, kCopies = 1;
  static Place a(int l, int e) { return {l % 16, e / 4 * 8 + l / 16 * 4 + e % 4}; }
  static Place b(int l, int e) { return a(l, e); }
  static Place d(int l, int e) { return {l / 16 * 8 + e, l % 16}; }
};

float flushed(float x, float smallest) {
  return __builtin_fabsf(x) < smallest ? __builtin_copysignf(0.f, x) : x;
}

// Collects an operand as [k][i] or [k][j]. Where the lanes must hold two copies, a difference gives poison.
template <class Layout, int kSize, Place place(int, int)>
void gather_bits(uint16_t (&bits)[Layout::kK][kSize], const Lane* wave, int operand) {
  constexpr int kOwners = Layout::kLanes / Layout::kCopies, kEach = Layout::kK * kSize / kOwners;
  for (int l = 0; l < kOwners; ++l) {
    const uint16_t* own = static_cast<const uint16_t*>(wave[l].inputs[operand]);
    const uint16_t* twin = static_cast<const uint16_t*>(wave[l + Layout::kLanes - kOwners].inputs[operand]);
#pragma GCC unroll 16
    for (int e = 0; e < kEach; ++e) {
      const Place at = place(l, e);
      bits[at.second][at.first] = own[e] == twin[e] ? own[e] : kPoison * 0x0101;
    }
  }
}

template <class Layout, int kSize, Place place(int, int)>
void gather(float (&values)[Layout::kK][kSize], const Lane* wave, int operand, bool flush) {
  uint16_t bits[Layout::kK][kSize];
  gather_bits<Layout, kSize, place>(bits, wave, operand);
  widen(values[0], bits[0], Layout::kK * kSize, wave->word == kBfloats, flush);
}

template <class Layout>
void multiply_bytes(Lane* wave) {
  uint16_t a[Layout::kK][Layout::kM], b[Layout::kK][Layout::kN];
  gather_bits<Layout, Layout::kM, Layout::a>(a, wave, 0);
  gather_bits<Layout, Layout::kN, Layout::b>(b, wave, 1);
  for (int l = 0; l < Layout::kLanes; ++l) {
    for (int e = 0; e < Layout::kM * Layout::kN / Layout::kLanes; ++e) {
      const auto [i, j] = Layout::d(l, e);
      for (int k = 0; k < Layout::kK; ++k) {
        static_cast<uint32_t*>(wave[l].output)[e] +=
            int8_t(a[k][i]) * int8_t(b[k][j]) + int8_t(a[k][i] >> 8) * int8_t(b[k][j] >> 8);
      }
    }
  }
}

template <class Layout>
void multiply_as(Lane* wave, bool flush) {
  if (wave->word == kBytes) return multiply_bytes<Layout>(wave);
  constexpr int kM = Layout::kM, kN = Layout::kN, kK = Layout::kK, kEach = kM * kN / Layout::kLanes;
  using Floats = float __attribute__((vector_size(32)));
  alignas(Floats) float a[kK][kM], b[kK][kN], product[kM][kN];
  gather<Layout, kM, Layout::a>(a, wave, 0, flush);
  gather<Layout, kN, Layout::b>(b, wave, 1, flush);
  for (int j = 0; j < kN; j += 8) {
    for (int i = 0; i < kM; ++i) {
      Floats sum = {};
#pragma GCC unroll 16
      for (int k = 0; k < kK; ++k) sum += a[k][i] * *reinterpret_cast<const Floats*>(&b[k][j]);
      *reinterpret_cast<Floats*>(&product[i][j]) = sum;
    }
  }
  for (int l = 0; l < Layout::kLanes; ++l) {
    float* d = static_cast<float*>(wave[l].output);
#pragma GCC unroll 16
    for (int e = 0; e < kEach; ++e) {
      const Place at = Layout::d(l, e);
      d[e] += product[at.first][at.second];
    }
    for (int e = 0; flush && e < kEach; ++e) d[e] = flushed(d[e], 0x1p-126f);
  }
}

template <class Layout, int kGeneration>
void multiply_as_rdna(Lane* wave) {
  if (wave->word == kBytes) return multiply_bytes<Layout>(wave);
  float a[16][16], b[16][16], d[16][16];
  gather<Layout, 16, Layout::a>(a, wave, 0, false);
  gather<Layout, 16, Layout::b>(b, wave, 1, false);
  const auto each_sum = [&](auto visit) {
    for (int l = 0; l < Layout::kLanes; ++l) {
      for (int e = 0; e < 8; ++e) {
        const Place at = Layout::d(l, e);
        visit(static_cast<float*>(wave[l].output)[e], d[at.first][at.second]);
      }
    }
  };
  each_sum([](float in_lane, float& sum) { sum = in_lane; });
  wmma::multiply<kGeneration>(d, a, b, wave->word);
  each_sum([](float& in_lane, float sum) { in_lane = sum; });
}

}  // namespace

__attribute__((noinline)) void widen(float* values, const uint16_t* bits, int count, bool is_bf16,
                                     bool flush) {
  if (is_bf16) {
    for (int i = 0; i < count; ++i) values[i] = __builtin_bit_cast(float, uint32_t(bits[i]) << 16);
  } else {
    for (int i = 0; i < count; ++i) values[i] = half_to_float(bits[i]);
  }
  if (!flush) return;
  for (int i = 0; i < count; ++i) values[i] = flushed(values[i], is_bf16 ? 0x1p-126f : 0x1p-14f);
}

void multiply(Machine& m, Lane* wave) {
  const auto instruction = Instruction(wave->selector);
  const bool is_mfma = instruction == Instruction::kMfma32x32x8 || instruction == Instruction::kMfma16x16x16;
  if (m.job.wave_size != (is_mfma ? 64 : 32)) fail(m, "this architecture has no such matrix instruction");
  for (const Lane* lane = wave; lane < wave + m.job.wave_size; ++lane) {
    if (lane->selector != wave->selector || lane->word != wave->word) {
      fail(m, "deadlock: threads %d and %d wait in different matrix instructions", wave->id, lane->id);
    }
  }
  const bool flush = m.job.flushes_subnormals;
  switch (instruction) {
    case Instruction::kMma16x8x16:
      return multiply_as<Mma16x8x16>(wave, flush);
    case Instruction::kMfma32x32x8:
      return multiply_as<Mfma<32>>(wave, flush);
    case Instruction::kMfma16x16x16:
      return multiply_as<Mfma<16>>(wave, flush);
    case Instruction::kWmmaRdna3:
      return multiply_as_rdna<WmmaRdna3, 3>(wave);
    case Instruction::kWmmaRdna4:
      return multiply_as_rdna<WmmaRdna4, 4>(wave);
  }
}

}  // namespace emu
