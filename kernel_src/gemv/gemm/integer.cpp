// 8-bit weights times many 8-bit vectors, on the matrix unit. The sums are exact.
//
// Both operands come through shared memory. A wave takes kStrips tiles of 16 rows, and all the vectors. For
// the zero points, each thread also adds up one row of the weights or one vector.
#include "arch/matrix_bytes.h"
#include "gemv/gemm/work.h"
#include "tile/pipeline.h"

namespace kd::gemv {

KD_CONSTANT(kWeightFlip, u32(0));
KD_CONSTANT(kInputFlip, u32(0));

struct Params : Tiling {
  int symmetric;  // Both zero points are 0.
};

using Unit = ByteMatrix;
constexpr int kRows = kWaves * kStrips * 16, kStep = 128;
constexpr int kLines = kRows + kVectors, kOwnLines = (kLines + kThreads - 1) / kThreads;

struct Stages {
  SharedTile<i8, kRows, kStep> weights[kStages];
  SharedTile<i8, kVectors, kStep> x[kStages];
};
// They take the stages' place.
struct Results {
  Line lines[kLines];
  int products[kVectors][kRows + 4];
};
KD_SHARED_BYTES(sizeof(Stages) > sizeof(Results) ? sizeof(Stages) : sizeof(Results));

template <bool kIsB, class Tile>
KD_DEVICE Unit::A signed_operand(const Tile& tile, int row, int k) {
  Unit::A operand = Unit::load_bytes<kIsB>(tile.values + Tile::offset(row, k), Tile::kStride);
  KD_UNROLL
  for (u32& word : operand.values) word ^= kIsB ? kWeightFlip : kInputFlip;
  return operand;
}

KD_DEVICE int sum_of_step(const i8* line, u32 flip, int sum) {
  KD_UNROLL
  for (int k = 0; k < kStep; k += 16) {
    const auto words = load<Vec<u32, 4>>(line + k);
    KD_UNROLL
    for (const u32 word : words.values) sum = dot4(word ^ flip, 0x01010101, sum);
  }
  return sum;
}

// Each thread keeps to one row, and takes a few vectors at once.
KD_DEVICE void write_outputs(const Params& p, const Results& results, Place place) {
  constexpr int kPerRow = kThreads / kRows, kAtOnce = 4;
  static_assert(kThreads % kRows == 0 && kVectors % (kPerRow * kAtOnce) == 0);
  const int row = thread_id() % kRows, vectors = min(p.vectors - place.first_vector, kVectors);
  if (place.first_row + row >= p.rows) return;
  const Line own = results.lines[row];
  Element* y = p.y + place.first_vector * p.y_strides[0] + (place.first_row + row) * p.y_strides[1];
  KD_NO_UNROLL
  for (int first = thread_id() / kRows * kAtOnce; first < vectors; first += kPerRow * kAtOnce) {
    Element outputs[kAtOnce];
    KD_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      outputs[i] = integer_output(p, results.products[first + i][row], own, results.lines[kRows + first + i]);
    KD_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < vectors) y[(first + i) * p.y_strides[0]] = outputs[i];
    }
  }
}

KD_KERNEL(gemm_integer) {
  const Place place = place_of<kRows>(p, block_x());
  const int wave_row = uniform(wave_id()) * kStrips * 16, steps = ceil_div(p.length, kStep);
  await_previous_launch();
  allow_next_launch();

  Unit::C sums[kVectors / 16][kStrips] = {};
  int line_sums[kOwnLines] = {};
  const auto multiply_step = [&](int, auto weights, auto x) {
    KD_UNROLL
    for (int k = 0; k < kStep; k += Unit::kK) {
      Unit::B right[kStrips];
      KD_UNROLL
      for (int n = 0; n < kStrips; ++n) right[n] = signed_operand<true>(weights.tile, wave_row + n * 16, k);
      KD_UNROLL
      for (int m = 0; m < kVectors / 16; ++m) {
        const Unit::A left = signed_operand<false>(x.tile, m * 16, k);
        KD_UNROLL
        for (int n = 0; n < kStrips; ++n) Unit::multiply(sums[m][n], left, right[n]);
      }
    }
    KD_UNROLL
    for (int i = 0; i < kOwnLines; ++i) {
      const int line = i * kThreads + thread_id();
      if (p.symmetric || line >= kLines) continue;
      const i8* first = line < kRows ? weights.tile.values + weights.tile.offset(line, 0)
                                     : x.tile.values + x.tile.offset(line - kRows, 0);
      line_sums[i] = sum_of_step(first, line < kRows ? kWeightFlip : kInputFlip, line_sums[i]);
    }
  };
  const InputMatrix weights(reinterpret_cast<const i8*>(in_global(p.weight)), p.rows, p.length,
                            p.weight_stride, nullptr);
  Stages& stages = *reinterpret_cast<Stages*>(shared_memory());
  run_steps<kStages>(
      steps, multiply_step,
      CopyStream(stages.weights,
                 [&](int step) { return weights.tile<kRows, kStep>(place.first_row / kRows, step); }),
      CopyStream(stages.x, [&](int step) { return vectors_at<i8, kStep>(p, place, step * kStep); }));
  sync_block();

  // The zeros after K were flipped too.
  const int padding = steps * kStep - p.length;
  Results& results = *reinterpret_cast<Results*>(shared_memory());
  KD_UNROLL
  for (int i = 0; i < kOwnLines; ++i) {
    const int line = i * kThreads + thread_id();
    if (line < kRows) {
      const int row = min(place.first_row + line, p.rows - 1);
      results.lines[line] = row_line(p, row, line_sums[i] - padding * i8(kWeightFlip));
    } else if (line < kLines) {
      const int vector = min(place.first_vector + line - kRows, p.vectors - 1);
      results.lines[line] = vector_line(p, vector, line_sums[i] - padding * i8(kInputFlip), kInputFlip);
    }
  }
  KD_UNROLL
  for (int i = 0; i < kVectors / 16 * kStrips * Unit::kValues; ++i) {
    const int e = i % Unit::kValues, n = i / Unit::kValues % kStrips, m = i / Unit::kValues / kStrips;
    results.products[m * 16 + Unit::row(Unit::slot(e))][wave_row + n * 16 + Unit::column(e)] =
        sums[m][n][e] - padding * i8(kWeightFlip) * i8(kInputFlip);
  }
  sync_block();
  write_outputs(p, results, place);
}

}  // namespace kd::gemv
