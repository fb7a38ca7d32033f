// Quantized weights times floating-point vectors, on the matrix unit.
//
// The codes of 16 rows become exact 16-bit integers, in registers: the A operand. A column of B holds one
// group of one vector and is zero for the other groups, so a column of C is the sum over one group, to which
// the group's scale is applied in float. With one vector, eight groups share an accumulator; with eight
// vectors, each group has its own. With kApart it always has, and B needs no zeros: that takes fewer
// instructions, and more registers.
//
// `p.split` waves share kTiles tiles, take their units in turn, kDepth at once, and meet in shared memory.
#include "gemv/weights.h"

namespace kd::gemv {

constexpr int kWaveRows = kTiles * kTileRows;
constexpr int kStageBytes = kPacked ? 0 : kTileRows * kRawPitch;

using Totals = float[kTiles][Thin::kRows][Thin::kRun];
using Steps = Product[kSteps];  // A group of x.

// In each column, the sum of x over that column's group. A column holds no other group, so none is masked.
KD_DEVICE Thin::C sum_inputs(const Steps& x) {
  constexpr u32 kOnes = kSame<Product::Term, f16> ? 0x3c003c00u : 0x3f803f80u;
  Thin::C sums = {};
  KD_UNROLL
  for (const Product& step : x)
    step.multiply_add(sums, [](int, int) { return Thin::Quarter{{kOnes, kOnes}}; });
  return sums;
}

// Takes kVectors columns of `own`, from `first` on. Lanes that lack them may take some too, and replace those
// later.
KD_DEVICE void keep_columns(Thin::C& sums, const Thin::C& own, int first) {
  KD_UNROLL
  for (int j = 0; j < Thin::kRows * Thin::kRun; ++j) {
    if (j % Thin::kRun / kVectors != first % Thin::kRun / kVectors) continue;
    if (first < kOwnGroups || first_own_group() == first / kOwnGroups * kOwnGroups) sums[j] = own[j];
  }
}

// In each column, the sum of code times x over that column's group: `first_group`, and every kVectors after.
KD_DEVICE Thin::C sum_products(const Weights& weights, const Steps& x, int first_group) {
  Thin::C sums = {};
  KD_UNROLL
  for (int span = 0; span < kSpan; ++span) {
#if KD_RDNA == 2
    schedule_fence();  // Else it decodes all groups at once, and spills.
#endif
    Thin::C own = {};
    KD_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const auto values_at = [&](int slot, int quarter) {
        return weights.values(slot, quarter, (first_group + span * kVectors) * kSteps + step);
      };
      const bool active = kApart || kSpan == 1 || Thin::b_column() / kVectors == span;
      x[step].multiply_add(kApart ? own : sums, values_at, active);
    }
    if constexpr (kApart) keep_columns(sums, own, span * kVectors);
  }
  return sums;
}

KD_DEVICE void accumulate(Totals& totals, const Weights (&weights)[kTiles], const Inputs& inputs) {
  KD_UNROLL
  for (int i = 0; i < kBatches * kVectors; ++i) {
    // Else all of x is loaded at once, and spills.
    if constexpr (kSame<Format, Int8> || (kSame<Element, float> && kWaveSize == 32)) schedule_fence();
    const int batch = i / kVectors, pass = i % kVectors;
    Steps x;
    KD_UNROLL
    for (int q = 0; q < Thin::kQuarters; ++q) {
      const InputWords words = inputs.get(batch, pass, q);
      KD_UNROLL
      for (int step = 0; step < kSteps; ++step)
        x[step].set_b<!kPacked>(q, words.values + step * sizeof(Element));
    }
    const Thin::C input_sums = Format::kHasOffset ? sum_inputs(x) : Thin::C{};
    KD_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const Thin::C sums = sum_products(weights[tile], x, batch * kBatch + pass);
      KD_UNROLL
      for (int j = 0; j < Thin::kRows * Thin::kRun; ++j) {
        const int slot = j / Thin::kRun, e = j % Thin::kRun, group = e / kVectors * kVectors + pass;
        const auto& factors = weights[tile].factors[slot];
        float& total = totals[tile][slot][e];
        total = fma(factors.scale(batch, first_own_group(), group), sums[j], total);
        if (Format::kHasOffset)
          total = fma(factors.offset(batch, first_own_group(), group), input_sums[j], total);
      }
    }
  }
}

// This wave's units of the tiles from `first_tile` on, times the vector `x` of this lane's column.
template <class F = Format>
KD_DEVICE void sum_units(Totals& totals, const Params& p, int first_tile, int first_unit, const Element* x,
                         u8* stage) {
  const int last_tile = (p.rows - 1) / kTileRows;
  [[maybe_unused]] float offsets[kTiles * Thin::kRows];
  if constexpr (kSame<F, Int8>) {
    KD_UNROLL
    for (int i = 0; i < kTiles * Thin::kRows; ++i) {
      const int row =
          min((first_tile + i / Thin::kRows) * kTileRows + Thin::row(i % Thin::kRows), p.rows - 1);
      offsets[i] = -float(signed_zero_point(affine<kWeightZero>(p, row), p.weight_flip));
    }
  }

  KD_NO_UNROLL
  for (int unit = first_unit; unit < p.units; unit += kDepth * p.split) {
    WeightsOf<F> weights[kDepth][kTiles];
    Inputs inputs[kDepth];
    KD_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      if (d > 0 && unit + d * p.split >= p.units) continue;
      inputs[d].start(x, p.length, unit + d * p.split);
      KD_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        u8* own_stage = stage + (d * kTiles + tile) * kStageBytes;
        weights[d][tile].start(p, min(first_tile + tile, last_tile), unit + d * p.split, own_stage);
      }
    }
    if constexpr (!kPacked) {
      commit_copies();
      wait_copies<0>();
    }
    sync_wave();  // It also keeps the compiler from moving loads down to their uses.
    KD_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      // No unit is beyond `p.length`. That branch only keeps all the loads ahead of the arithmetic.
      if (d > 0 ? unit + d * p.split >= p.units : kFence && unit >= p.length) continue;
      KD_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        weights[d][tile].finish(p);
        if constexpr (kSame<F, Int8>) {
          KD_UNROLL
          for (int s = 0; s < Thin::kRows; ++s)
            weights[d][tile].factors[s].row_offset = offsets[tile * Thin::kRows + s];
        }
      }
      accumulate(totals, weights[d], inputs[d]);
    }
    if constexpr (!kPacked) sync_wave();
  }
}

// Adds up `partial[wave][row][column]` over the waves that share a row and the columns that share a vector.
KD_DEVICE void write_outputs(const Params& p, const float* partial, int first_row, int first_vector) {
  constexpr int kPerWave = kWaveRows * kBatch;
  KD_NO_UNROLL
  for (int i = thread_id(); i < p.teams * kPerWave; i += kThreads) {
    const float* team = partial + i / kPerWave * p.split * kPerWave + i % kPerWave;
    float sum = 0.f;
    KD_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) sum += wave < p.split ? team[wave * kPerWave] : 0.f;
    sum = wave_reduce<kBatch, kVectors>(sum, [](float a, float b) { return a + b; });
    const int row = first_row + i / kBatch, vector = first_vector + i % kBatch;
    if (i % kBatch >= kVectors || row >= p.rows || vector >= p.vectors) continue;
    if constexpr (kSame<Format, Int8>) sum = float(sum * affine<kWeightScale>(p, row));
    // Whether an infinite input gives an infinity or a NaN would depend on the format. It is always a NaN.
    p.y[vector * p.y_strides[0] + row * p.y_strides[1]] =
        from_float<Element>(is_finite(sum) ? sum : sum * 0.f);
  }
}

KD_KERNEL(gemv_matrix) {
  // Blocks that read the same weights are neighbours, so those beyond the first find them in the cache.
  const int row_block = p.passes.divide(block_x());
  const int first_vector = (block_x() - row_block * p.passes.value) * kVectors;
  const int wave = uniform(wave_id()), first_unit = wave & (p.split - 1);
  const int first_tile = (row_block * p.teams + (wave >> p.log_split)) * kTiles;
  const bool has_rows = first_tile * kTileRows < p.rows;

  // Blocks that start while the launch ahead ends can have their weights on the way. In later ones it costs.
  if (kPrefetch > 0 && lane_id() < kPrefetch * kTiles && block_x() < p.early_blocks) {
    const int tile = first_tile + lane_id() % kTiles, unit = first_unit + lane_id() / kTiles * p.split;
    if (tile * kTileRows < p.rows && unit < p.units) Weights::prefetch(p, tile, unit);
  }
  await_previous_launch();
  allow_next_launch();

  float* partial = reinterpret_cast<float*>(shared_memory());
  u8* stages = reinterpret_cast<u8*>(partial + kWaves * kWaveRows * kBatch);
  const int vector = min(first_vector + Thin::b_column() % kVectors, p.vectors - 1);
  Totals totals = {};
  if (has_rows) {
    sum_units(totals, p, first_tile, first_unit, static_cast<const Element*>(p.x) + vector * p.x_stride,
              stages + wave * kDepth * kTiles * kStageBytes);
  }

  KD_UNROLL
  for (int i = 0; i < kTiles * Thin::kRows; ++i) {
    const int tile = i / Thin::kRows, slot = i % Thin::kRows, row = tile * kTileRows + Thin::row(slot);
    Vec<float, Thin::kRun> run;
    KD_UNROLL
    for (int e = 0; e < Thin::kRun; ++e) run[e] = totals[tile][slot][e];
    store(partial + (wave_id() * kWaveRows + row) * kBatch + Thin::first_column(), run);
  }
  sync_block();
  write_outputs(p, partial, row_block * p.teams * kWaveRows, first_vector);
}

}  // namespace kd::gemv
