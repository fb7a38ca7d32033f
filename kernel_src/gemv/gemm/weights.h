// Packed weights as the left operand of a product. So the sums are y transposed: a row for each row of the
// weights, and a column for each vector.
#pragma once

#include "arch/hints.h"
#include "arch/pairs.h"
#include "formats/formats.h"
#include "gemv/gemm/work.h"
#include "tile/registers.h"

namespace kd::gemv {

using namespace formats;

KD_CONSTANT(kFormat, 1);

using Format = FormatAt<kFormat>;
using Unit = Matrix<Element, 16, kKeepsSubnormals<Element>>;

constexpr int kSlab = 64, kSlabs = kUnit / kSlab;  // What is decoded at once.

// A RegisterTile, but for the GPUs whose f16 instruction would read a small weight as zero.
template <int kTiles>
struct Slabs {
  using Element = gemv::Element;
  static constexpr int kRows = kTiles * kTileRows, kColumns = kSlab;
  static constexpr bool kInRegisters = true;

  Unit::A fragments[kTiles][kSlab / 16];
};

// The last tile of the weights stands in for those beyond it.
KD_DEVICE const u8* unit_at(const Tiling& p, int tile, int unit) {
  return in_global(p.weight) +
         (i64(min(tile, (p.rows - 1) / kTileRows)) * p.units + unit) * kUnitBytes<Format>;
}

// A lane with two rows takes neighbours, which it can store together. Half of the lanes take the odd one
// first, so that a load meets every bank.
KD_DEVICE bool odd_row_first() { return Unit::kRows == 2 && Unit::row(0) >= 4; }
KD_DEVICE int first_own_row() { return Unit::row(0) * Unit::kRows; }
KD_DEVICE int own_row(int slot) { return first_own_row() + (slot ^ odd_row_first()); }

// A lane's share of one unit of one tile. The lanes of a row each work out the factors of a few groups.
class UnitWeights {
 public:
  KD_DEVICE void load(const u8* unit) {
    KD_UNROLL
    for (int i = 0; i < 2 * Unit::kPairs; ++i) {
      const int pair = i % Unit::kPairs, column = i / Unit::kPairs * 16 + Unit::pair_column(pair);
      strands_[i] = Strand<Format>::load(unit, own_row(Unit::pair_slot(pair)), column / 2);
    }
    KD_UNROLL
    for (int slot = 0; slot < Unit::kRows; ++slot)
      factors_[slot] = Factors::from_packed(unit + kCodeBytes<Format>, own_row(slot), first_own_group());
  }

  // Once for each unit, before `decode`. Only int8 has `row_offsets`.
  KD_DEVICE void prepare(const float* row_offsets) {
    KD_UNROLL
    for (int i = 0; i < Unit::kRows * kOwnCouples; ++i) {
      const int slot = i / kOwnCouples, couple = i % kOwnCouples;
      float values[2 * kFactors];
      KD_UNROLL
      for (int e = 0; e < 2; ++e) {
        const int batch = couple * 2 / kOwnGroups, group = couple * 2 % kOwnGroups + e;
        const float scale = values[e * kFactors] = factors_[slot].scale(batch, first_own_group(), group);
        if constexpr (kSame<Format, Int8>) {
          values[e * kFactors + 1] = row_offsets[slot];
        } else if constexpr (Format::kHasOffset) {
          const float offset = factors_[slot].offset(batch, first_own_group(), group);
          values[e * kFactors + 1] = kCentred ? fma(scale, float(kMiddle), offset) : offset;
        }
      }
      couples_[slot][couple] = rounded(values);
    }
  }

  // `slab` is a constant.
  KD_DEVICE void decode(Unit::A (&to)[kSlab / 16], int slab) const {
    constexpr int kSteps = 2 * Format::kGroup / 16;  // Of a couple.
    KD_UNROLL
    for (int first = 0; first < kSlab / 16; first += kSteps) {
      Couple couples[Unit::kRows];
      KD_UNROLL
      for (int slot = 0; slot < Unit::kRows; ++slot)
        couples[slot] = fetch(slot, (slab * kSlab / 16 + first) / kSteps * 2);
      KD_UNROLL
      for (int i = 0; i < kSteps * Unit::kPairs; ++i) {
        const int step = first + i / Unit::kPairs, pair = i % Unit::kPairs,
                  run = slab * kSlab / 32 + step / 2;
        const u32 values = strands_[step % 2 * Unit::kPairs + pair].template pair<Code, kMiddle>(run);
        const auto weights = scaled(values, couples[Unit::pair_slot(pair)], (step - first) * 2 / kSteps);
        Unit::set_pair(to[step], pair, weights);
      }
    }
  }

 private:
  static constexpr bool kHalves = sizeof(Element) == 2;
  using Code = Either<kHalves, Element, bf16>;
  // Codes from 0 up and their offset would cancel, and leave the rounding of both. So they are centred.
  static constexpr bool kCentred = kHalves && Format::kHasOffset && !kSame<Format, Int8>;
  static constexpr int kMiddle = kCentred ? 1 << (Format::kBits - 1) : Format::kZero;
  static constexpr int kFactors = Format::kHasOffset ? 2 : 1;
  static constexpr int kRowLanes = kWaveSize * Unit::kRows / kTileRows, kOwnGroups = kBatch / kRowLanes;
  static constexpr int kOwnCouples = kUnit / Format::kGroup / kRowLanes / 2;
  using Factors = Format::Factors<kOwnGroups>;
  // The scale, and any offset, of each of two neighbouring groups.
  using Couple = Vec<u32, 2 * kFactors * sizeof(Element) / 4>;

  static KD_DEVICE int first_own_group() {
    return (KD_NVIDIA ? lane_id() % kRowLanes : lane_id() / kTileRows) * kOwnGroups;
  }

  static KD_DEVICE Couple rounded(const float (&values)[2 * kFactors]) {
    Couple couple;
    KD_UNROLL
    for (int i = 0; i < int(sizeof(Couple)) / 4; ++i)
      couple[i] = kHalves ? pack2<Code>(values[2 * i], values[2 * i + 1]) : bit_cast<u32>(values[i]);
    return couple;
  }

  // That of `group` and the next, from the lane that has it.
  KD_DEVICE Couple fetch(int slot, int group) const {
    const int owner = group % kBatch / kOwnGroups;
    const int lane = KD_NVIDIA ? lane_id() / kRowLanes * kRowLanes + owner : lane_id() % 16 + 16 * owner;
    Couple couple = couples_[slot][(group / kBatch * kOwnGroups + group % kOwnGroups) / 2];
    KD_UNROLL
    for (u32& word : couple.values) word = kSame<Format, Int8> ? word : shuffle(word, lane);
    return couple;
  }

  // A pair of weights of the couple's first or second group.
  template <class Pair = Unit::Pair>
  static KD_DEVICE Pair scaled(u32 values, const Couple& couple, int group) {
    if constexpr (kHalves) {
      const auto twice = [&](int i) {
        const u32 word = couple[i / 2];
        return i % 2 ? repeat_half<1>(word) : repeat_half<0>(word);
      };
      constexpr u32 kNothing = 0x80008000u;  // Adding -0 changes no number, so a multiplication is left.
      const u32 offsets = kFactors == 2 ? twice(2 * group + 1) : kNothing;
      return bit_cast<Pair>(fma2<Code>(values, twice(group * kFactors), offsets));
    } else {
      const float scale = bit_cast<float>(couple[group * kFactors]);
      const float offset = kFactors == 2 ? bit_cast<float>(couple[2 * group + 1]) : 0.f;
      const Vec<float, 2> codes = unpack2<Code>(values);
      return bit_cast<Pair>(Vec<float, 2>{{fma(codes[0], scale, offset), fma(codes[1], scale, offset)}});
    }
  }

  Strand<Format> strands_[2 * Unit::kPairs];  // Of the two steps of a run.
  Factors factors_[Unit::kRows];
  Couple couples_[Unit::kRows][kOwnCouples];
};

// What int8 adds to the codes of this lane's rows, in the tile from `first_row` on.
KD_DEVICE void find_row_offsets(const Problem& p, int first_row, float (&offsets)[Unit::kRows]) {
  KD_UNROLL
  for (int slot = 0; kSame<Format, Int8> && slot < Unit::kRows; ++slot) {
    const int row = min(first_row + own_row(slot), p.rows - 1);
    offsets[slot] = -float(signed_zero_point(affine<kWeightZero>(p, row), p.weight_flip));
  }
}

// The values of a lane's first and last slot, as they lie in memory.
template <class T>
KD_DEVICE auto in_order(float a, float b) {
  if constexpr (Unit::kRows == 1) {
    return from_float<T>(a);
  } else if constexpr (kSame<T, float>) {
    return Vec<float, 2>{{odd_row_first() ? b : a, odd_row_first() ? a : b}};
  } else {
    const u32 pair = pack2<T>(a, b);
    return u32(pinned(word_between(pair, pair, odd_row_first() * 16)));
  }
}

template <int kTiles>
using Sums = Accumulator<kTiles * kTileRows, kVectors>;

// Stores a wave's part of y, or of its partial sums. A vector's outputs are contiguous, with room for an even
// number of them.
template <class T, class Own>
KD_DEVICE void store_sums(const Problem& p, T* y, i64 stride, Own& sums, Place place) {
  const int vector = place.first_vector + Own::first_column();
  KD_UNROLL
  for (int tile = 0; tile < Own::kRows / kTileRows; ++tile) {
    const int first_row = place.first_row + tile * kTileRows, row = first_row + first_own_row();
    const int room = row < p.rows ? p.vectors - vector : 0;
    [[maybe_unused]] f64 scales[Unit::kRows];
    KD_UNROLL
    for (int slot = 0; kSame<Format, Int8> && slot < Unit::kRows; ++slot)
      scales[slot] = affine<kWeightScale>(p, min(first_row + own_row(slot), p.rows - 1));
    const auto output = [&](int slot, int i) {
      float sum = sums.at(tile * Unit::kRows + slot, i);
      if constexpr (kSame<Format, Int8>) sum = float(sum * scales[slot]);
      return fma(sum, 0.f, sum);  // As in matrix.cpp, an infinity becomes a NaN.
    };
    // The hints leave a predicated store, where NVIDIA's compiler would branch around all the arithmetic.
    T* to = y + vector * stride + row;
    KD_UNROLL
    for (int i = 0; i < Own::kPerRow; ++i) {
      const auto values = in_order<T>(output(0, i), output(Unit::kRows - 1, i));
      if (Own::step(i) < room) store(to, values);
      to = pinned(to + (Own::step(i + 1) - Own::step(i)) * stride);
    }
  }
}

}  // namespace kd::gemv
