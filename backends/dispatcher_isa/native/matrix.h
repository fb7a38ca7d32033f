// MFMA and WMMA on f16, bf16 or signed bytes: d[i][j] = c[i][j] + a[i][k] * b[k][j], in the manuals' layouts.
#pragma once

#include "operands.h"
#include "wmma.h"

namespace isa {

// Element e of a lane's A or B, which is half a register, belongs to row or column lane % kSize, and to this
// k.
template <int kRdna, int kSize, int kDepth>
constexpr int depth_of(int lane, int e) {
  if (kRdna == 3) return e;
  if (kRdna == 4) return e / 4 * 8 + lane / 16 * 4 + e % 4;
  return lane / kSize * (kSize * kDepth / 64) + e;
}

// Register e of a lane's C or D belongs to column lane % kSize, and to this row.
template <int kRdna, int kSize>
constexpr int row_of(int lane, int e) {
  if (kRdna == 3) return 2 * e + lane / 16;
  if (kRdna == 4) return lane / 16 * 8 + e;
  return e / 4 * 8 + lane / kSize * 4 + e % 4;
}

// As [k][i] or [k][j]. RDNA3 wants the same in both halves of the wave, and a difference gives poison.
template <int kRdna, int kSize, int kDepth>
void gather(float (&values)[kDepth][kSize], const u32* rows, bool is_bf16, bool flush) {
  constexpr int kOwners = kRdna == 3 ? 16 : kRdna ? 32 : 64;
  const float smallest = !flush ? 0 : is_bf16 ? 0x1p-126f : 0x1p-14f;
  for (int e = 0; e < kSize * kDepth / kOwners; ++e) {
    const u32* row = rows + e / 2 * kLanes;
    for (int first = 0; first < kOwners; first += kSize) {
      float* __restrict line = values[depth_of<kRdna, kSize, kDepth>(first, e)];
      for (int i = 0; i < kSize; ++i) {
        const u32 word = kRdna == 3 && row[i] != row[i + 16] ? kPoison : row[first + i],
                  half = word >> e % 2 * 16;
        line[i] = flushed(is_bf16 ? as_float(half << 16) : from_half(half), smallest);
      }
    }
  }
}

// A and B have each k in the same byte of the same register, in the same sixteen lanes.
template <int kRdna, int kDepth>
void multiply_bytes(Wave& wave, const Step& step) {
  constexpr int kWave = kRdna ? 32 : 64, kOwners = kRdna == 3 ? 16 : kWave, kValues = 256 / kWave;
  const auto word = [&](int source, int at) {
    const u32* row = wave.vector(step.sources[source]);
    return kRdna == 3 && row[at] != row[at + 16] ? kPoison : row[at];
  };
  const Operand& c = step.sources[2];
  u32 d[kValues][kWave];
  for (int e = 0; e < kValues; ++e) {
    for (int lane = 0; lane < kWave; ++lane) {
      d[e][lane] = is_vector(c) ? wave.vector(c)[e * kLanes + lane] : u32(scalar(wave, c));
      for (int i = 0; i < kDepth / 4; ++i) {
        const int first = i * 16 / kOwners * kLanes + i * 16 % kOwners;
        const u32 a = word(0, first + row_of<kRdna, 16>(lane, e)), b = word(1, first + lane % 16);
        for (int shift = 0; shift < 32; shift += 8) d[e][lane] += int8_t(a >> shift) * int8_t(b >> shift);
      }
    }
  }
  for (int e = 0; e < kValues; ++e) memcpy(wave.vector(step.results[0]) + e * kLanes, d[e], sizeof d[e]);
}

template <int kRdna, int kSize, int kDepth>
void multiply(Wave& wave, const Step& step, bool flush) {
  if (step.flags & kSigned) return multiply_bytes<kRdna, kDepth>(wave, step);
  constexpr int kWave = kRdna ? 32 : 64;
  const bool is_bf16 = step.flags & kBfloat;
  float a[kDepth][kSize], b[kDepth][kSize], d[kSize][kSize];
  gather<kRdna>(a, wave.vector(step.sources[0]), is_bf16, flush);
  gather<kRdna>(b, wave.vector(step.sources[1]), is_bf16, flush);
  const auto each_run = [&](const Operand& operand, auto visit) {
    for (int e = 0; e < kSize * kSize / kWave; ++e) {
      for (int first = 0; first < kWave; first += kSize) {
        visit(d[row_of<kRdna, kSize>(first, e)], wave.vector(operand) + e * kLanes + first);
      }
    }
  };
  if (const Operand& c = step.sources[2]; is_vector(c)) {
    each_run(c, [](float* sums, u32* run) { memcpy(sums, run, sizeof(d[0])); });
  } else {
    for (auto& sums : d) {
      for (float& sum : sums) sum = as_float(u32(scalar(wave, c)));
    }
  }
  if constexpr (kRdna) {
    wmma::multiply<kRdna>(d, a, b, is_bf16);
  } else {
    for (int i = 0; i < kSize; ++i) {
      float products[kSize] = {};
      for (int k = 0; k < kDepth; ++k) {
        for (int j = 0; j < kSize; ++j) products[j] += a[k][i] * b[k][j];
      }
      for (int j = 0; j < kSize; ++j) d[i][j] = flushed(d[i][j] + products[j], flush ? 0x1p-126f : 0);
    }
  }
  each_run(step.results[0], [](float* sums, u32* run) { memcpy(run, sums, sizeof(d[0])); });
}

// MFMA ignores EXEC. WMMA is defined only for a whole wave.
inline void run_matrix(Machine& m, Wave& wave, const Step& step) {
  const int size = step.numbers[0], depth = step.numbers[1];
  if (!m.job.rdna) {
    const auto mfma = size == 32 ? (depth == 4   ? multiply<0, 32, 4>
                                    : depth == 8 ? multiply<0, 32, 8>
                                                 : multiply<0, 32, 16>)
                                 : (depth == 8    ? multiply<0, 16, 8>
                                    : depth == 16 ? multiply<0, 16, 16>
                                                  : multiply<0, 16, 32>);
    mfma(wave, step, m.job.flushes_subnormals);
  } else if (wave.exec() == wave.all_lanes()) {
    (m.job.rdna == 3 ? multiply<3, 16, 16> : multiply<4, 16, 16>)(wave, step, false);
  } else if (wave.exec()) {
    fail(m, wave, kPartialMatrix, __builtin_ctzll(~wave.exec()));
  }
}

}  // namespace isa
