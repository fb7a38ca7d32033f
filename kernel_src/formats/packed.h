// The packed form of a unit of 16 rows, which is the same for every kernel and GPU.
//
// A unit is eight runs of 32 weights. Strand `t` of a row is the pair 2t, 2t + 1 of each run, in words of its
// own: so a kernel can take whichever pairs its matrix instruction wants. Four strands make a cell. In
// memory,
//   [word of a strand][row][cell][strand]   cell `c` lies at `c ^ row / 2 % 4`, which spreads the banks
//   [row][cell][2]                          the last bit of odd kBits; two strands share a word
//   [row][bytes], for each power of two in kFactorBytes, the largest first
// dispatcher/ops/common/quantized/packing.py has the same on the host.
#pragma once

#include "arch/streaming.h"
#include "formats/unit.h"

namespace kd::formats {

template <class F>
inline constexpr int kCodeBytes = kTileRows * kUnit / 8 * F::kBits;
template <class F>
inline constexpr int kUnitBytes = kCodeBytes<F> + kTileRows * F::kFactorBytes;
constexpr int kPlaneBytes = kTileRows * 64;

KD_DEVICE u32 cell_at(u32 row, u32 quarter) { return row * 64 + (quarter ^ row / 2 % 4) * 16; }
KD_DEVICE u32 last_bits_at(int row, int quarter) { return row * 32 + quarter * 8; }

// Where byte `i` of a row's factors lies, after the codes.
template <class F>
KD_DEVICE int factor_at(int row, int i) {
  int start = 0, size = 32;
  for (; size > 1 && i >= start + (F::kFactorBytes & size); size /= 2) start += F::kFactorBytes & size;
  return start * kTileRows + row * size + i - start;
}

// It holds four words of codes: bytes 0 and 2 of word `i` are the pair of run 2i, and the others that of the
// next. Below eight bits, their bytes are stacked. Of six bits, the last lies in the spare bits of the
// others.
template <class F>
struct Strand {
  static constexpr int kWords = F::kBits / 2, kEvenBits = 2 * kWords, kStacked = 8 / kEvenBits;
  u32 words[kWords];
  u32 last_bits;

  static KD_DEVICE Strand load(const u8* unit, int row, int t) {
    const int quarter = F::kGroup == 32 ? t / 4 : t % 8 / 2,
              place = F::kGroup == 32 ? t % 4 : t / 8 * 2 + t % 2;
    Strand strand = {};
    KD_UNROLL
    for (int w = 0; w < kWords; ++w)
      strand.words[w] = kd::load<u32>(unit + w * kPlaneBytes + cell_at(row, quarter) + place * 4);
    if constexpr (F::kBits % 2) {
      const u8* own = unit + kWords * kPlaneBytes + last_bits_at(row, quarter) + place / 2 * 4;
      strand.last_bits = kd::load<u32>(own) >> place % 2 * 4;
    }
    return strand;
  }

  static KD_DEVICE Strand of(const u32 (&codes)[4]) {
    Strand strand = {};
    KD_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (F::kHasTable) {
        strand.words[i / 2] |= (to_nibbles(codes[i]) & 0xffffu) << i % 2 * 16;
      } else if constexpr (F::kBits == 6) {
        if (i < 3) strand.words[i] = stack_bits(codes[i], 6, codes[3], 2 * i);
      } else {
        constexpr u32 kEach = 0x01010101u;
        strand.words[i / kStacked] |= (codes[i] & ((1 << kEvenBits) - 1) * kEach) << i % kStacked * kEvenBits;
        if (F::kBits % 2) strand.last_bits |= (codes[i] >> kEvenBits & kEach) << i;
      }
    }
    return strand;
  }

  // The two values of a run as an exact pair of T, less kLess in place of the format's zero.
  template <class T, int kLess = F::kZero>
  KD_DEVICE u32 pair(int run) const {
    const int i = run / 2, byte_at = run % 2 * 8;
    if constexpr (F::kHasTable) {
      static_assert(kLess == 0);
      return table_pair<F, T>(words[i / 2] >> i % 2 * 16, run % 2);
    } else if constexpr (F::kBits == 6) {
      const u32 last = stack_bits(stack_bits(words[0] >> 6, 2, words[1], 6), 4, words[2], 6);
      return linear_pair<F, T, kLess>(i < 3 ? words[i % 3] : last, byte_at);
    } else if constexpr (F::kBits % 2) {
      const u32 low = words[i / kStacked] >> i % kStacked * kEvenBits;
      return linear_pair<F, T, kLess>(stack_bits(low, kEvenBits, last_bits, i), byte_at);
    } else {
      return linear_pair<F, T, kLess>(words[i / kStacked], byte_at + i % kStacked * kEvenBits);
    }
  }
};

template <class F>
struct Cell {
  static constexpr int kWords = Strand<F>::kWords;
  Strand<F> strands[4];

  // From global memory, of row `row + below`. The latter is a multiple of 8, so both share an address.
  static KD_DEVICE Cell read(const u8* unit, int row, int quarter, int below = 0) {
    Cell cell = {};
    KD_UNROLL
    for (int w = 0; w < kWords; ++w) {
      const auto words = read_once(unit + cell_at(row, quarter) + cell_at(below, 0) + w * kPlaneBytes);
      KD_UNROLL
      for (int s = 0; s < 4; ++s) cell.strands[s].words[w] = words[s];
    }
    if constexpr (F::kBits % 2) {
      const auto words = load<Vec<u32, 2>>(unit + last_bits_at(row, quarter) + last_bits_at(below, 0) +
                                           kWords * kPlaneBytes);
      KD_UNROLL
      for (int s = 0; s < 4; ++s) cell.strands[s].last_bits = words[s / 2] >> s % 2 * 4;
    }
    return cell;
  }

  static KD_DEVICE Cell of(const RawRow& row, int quarter) {
    Cell cell;
    KD_UNROLL
    for (int s = 0; s < 4; ++s) {
      u32 codes[4];
      KD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const u32 even = F::raw_codes(row, quarter, 4 * i + s / 2),
                  odd = F::raw_codes(row, quarter, 4 * i + 2 + s / 2);
        codes[i] = s % 2 ? pick_bytes<0x7362>(even, odd) : pick_bytes<0x5140>(even, odd);
      }
      cell.strands[s] = Strand<F>::of(codes);
    }
    return cell;
  }

  // Of a cell that `of` made.
  KD_DEVICE void write(u8* unit, int row, int quarter) const {
    const auto& [a, b, c, d] = strands;
    KD_UNROLL
    for (int w = 0; w < kWords; ++w)
      store(unit + cell_at(row, quarter) + w * kPlaneBytes,
            Vec<u32, 4>{{a.words[w], b.words[w], c.words[w], d.words[w]}});
    if constexpr (F::kBits % 2) {
      const Vec<u32, 2> words = {{a.last_bits | b.last_bits << 4, c.last_bits | d.last_bits << 4}};
      store(unit + last_bits_at(row, quarter) + kWords * kPlaneBytes, words);
    }
  }

  // The four values of word `i`, in order.
  template <class T>
  KD_DEVICE Vec<u32, 2> values(int i) const {
    return {{strands[i % 2 * 2].template pair<T>(i / 2), strands[i % 2 * 2 + 1].template pair<T>(i / 2)}};
  }
};

}  // namespace kd::formats
