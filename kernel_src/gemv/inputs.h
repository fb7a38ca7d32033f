// What matrix.cpp takes, and how it reads a floating-point x.
#pragma once

#include "arch/hints.h"
#include "formats/formats.h"
#include "gemv/common.h"
#include "tile/thin.h"

namespace kd::gemv {

using namespace formats;

KD_CONSTANT(kVectors, 1);  // In one pass over the weights.
KD_CONSTANT(kDepth, 2);    // The steps along a row whose loads are under way at once.
KD_CONSTANT(kFormat, 1);
KD_CONSTANT(kPacked, true);
KD_CONSTANT(kApart, false);
KD_CONSTANT(kFence, false);
KD_CONSTANT(kTiles, 2);            // Of 16 rows, that a wave takes.
KD_CONSTANT(kPrefetch, 0);         // The units that a wave asks for while the launch ahead ends.
KD_CONSTANT(kRawPitch, 176);       // The bytes in shared memory for a row's unit that is not packed.
KD_CONSTANT(kAlignedUnits, true);  // Such units start on multiples of 16 bytes.

struct Params : Problem {
  int row_bytes, units;
  int split, log_split, teams;  // A block has `teams` of `split` waves.
  int early_blocks;             // Those that prefetch.
};

using Format = FormatAt<kFormat>;
using Product = ThinProduct<Element>;
using Thin = Product::Unit;

// A group takes kSteps products. The eight columns serve kSpan groups of each of the kVectors vectors.
constexpr int kSteps = Format::kGroup / 16, kSpan = kBatch / kVectors;
constexpr int kBatches = kUnit / Format::kGroup / kBatch;

// A quarter of a group of x, as it lies in memory.
using InputWords = Vec<u32, kSteps * sizeof(Element)>;

// A lane's share of x over one unit.
class Inputs {
 public:
  // `x` is the vector of this lane's column, and `length` a multiple of 8.
  KD_DEVICE void start(const Element* x, int length, int unit) {
    x_ = x;
    length_ = length;
    first_ = per_lane(unit * kUnit + Thin::b_column() / kVectors * kVectors * Format::kGroup);
    if constexpr (kEarly) {
      KD_UNROLL
      for (int i = 0; i < kReads; ++i) early_[i] = read(i);
    }
  }

  KD_DEVICE InputWords get(int batch, int pass, int quarter) const {
    const int i = (batch * kVectors + pass) * Thin::kQuarters + quarter;
    return kEarly ? early_[kEarly ? i : 0] : read(i);
  }

 private:
  static constexpr int kReads = kBatches * kVectors * Thin::kQuarters;
  // Where registers allow, x is under way together with the weights.
  static constexpr bool kEarly = kReads * sizeof(InputWords) <= 32;

  KD_DEVICE InputWords read(int i) const {
    constexpr int kValues = Format::kGroup / 4;
    const int pass = i / Thin::kQuarters % kVectors, batch = i / Thin::kQuarters / kVectors;
    const int k =
        first_ + (batch * kBatch + pass) * Format::kGroup + Thin::quarter(i % Thin::kQuarters) * kValues;
    // Past the end a block format's factors are zero, so any of x will do.
    InputWords words = load<InputWords>(x_ + min(k, length_ - kValues));
    if constexpr (kSame<Format, Int8>) {
      const u32 keep = per_lane(k < length_ ? -1 : 0);  // A choice would become a branch around the load.
      KD_UNROLL
      for (u32& word : words.values) word &= keep;
    }
    return words;
  }

  const Element* x_;
  int length_, first_;
  InputWords early_[kEarly ? kReads : 1];
};

}  // namespace kd::gemv
