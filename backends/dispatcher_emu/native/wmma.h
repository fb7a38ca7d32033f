// The arithmetic of RDNA's WMMA with float32 sums, which is not IEEE's and is in no manual. The rules are
// those that AMD's rocjitsu emulator derives from captures of a gfx1100 and a gfx1201. It includes nothing.
//
// A sum runs in steps of a few products. A step cuts its terms to multiples of one unit, adds them exactly,
// and rounds once, to nearest even. The unit is the larger of 2^-26 of the sum's power of two and 2^-24 of
// the largest product of its factors' powers of two. A subnormal factor counts with the smallest normal one.
#pragma once

// Without AVX, compilers warn that passing these vectors has another ABI. They never leave this file.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace wmma {
namespace detail {

// Four columns at once. Products, units and cut sums are all exact in float64.
using Wide = double __attribute__((vector_size(32)));
using Bits = long long __attribute__((vector_size(32)));
using Narrow = float __attribute__((vector_size(16)));

constexpr long long kSign = -0x7fffffffffffffff - 1, kExponent = 0x7ffll << 52;
constexpr double kSmallestNormal = 0x1p-126;

struct Scaled {
  Wide value, power;  // The power of a zero is zero.
};

inline Wide all(double x) { return Wide{x, x, x, x}; }
inline Wide only(Bits where, Wide x) { return Wide(where & Bits(x)); }
inline Wide larger(Wide a, Wide b) { return a > b ? a : b; }
inline Wide magnitude(Wide x) { return Wide(Bits(x) & ~kSign); }
inline Wide power_of_two(Wide x) { return Wide(Bits(x) & kExponent); }
inline Wide flushed(Wide x) { return magnitude(x) < kSmallestNormal ? Wide(Bits(x) & kSign) : x; }

// Down to a multiple of `unit`, which is a power of two.
inline Wide cut(Wide x, Wide unit) {
  const Wide shift = unit * 0x1.8p52, nearest = x + shift - shift;
  return nearest - only(nearest > x, unit);
}

// Two products. Magnitudes are cut, and a product whose sign is not the sum's, even a zero, is negated as in
// one's complement: it comes out one unit too large. Subnormal sums become zero.
inline Wide rdna3_step(Wide sum, const Scaled* products) {
  sum = flushed(sum);
  const Bits sign = Bits(sum) & kSign;
  const Wide unit =
      larger(power_of_two(sum) * 0x1p-26, larger(products[0].power, products[1].power) * 0x1p-24);
  Wide total = cut(magnitude(sum), unit);
  for (int i = 0; i < 2; ++i) {
    const Wide size = cut(magnitude(products[i].value), unit);
    total += (Bits(products[i].value) ^ sign) < 0 ? -size - unit : size;
  }
  // What would round up to the smallest normal number stays.
  return only(magnitude(total) >= kSmallestNormal * (1 - 0x1p-25), Wide(Bits(total) ^ sign));
}

// Four products, each pair first added with a unit of its own. Terms are cut downwards, but a sum below the
// unit is dropped.
inline Wide rdna4_step(Wide sum, const Scaled* products) {
  Wide pairs[2], unit = larger(power_of_two(sum), all(kSmallestNormal)) * 0x1p-26;
  for (int i = 0; i < 2; ++i) {
    const Scaled &first = products[2 * i], &second = products[2 * i + 1];
    const Wide own = larger(first.power, second.power) * 0x1p-24;
    pairs[i] = cut(first.value, own) + cut(second.value, own);
    unit = larger(unit, own);
  }
  const Wide total = only(magnitude(sum) >= unit, cut(sum, unit)) + cut(pairs[0], unit) + cut(pairs[1], unit);
  return only(magnitude(total) > 0x1p-150, total);
}

template <int kGeneration>
inline void widen(Scaled (&to)[16][4], const float (&from)[16][16], bool is_bf16) {
  for (int k = 0; k < 16; ++k) {
    // RDNA4 takes the lower half-wave's eight values of k first.
    const float* row = from[kGeneration == 3 ? k : k % 4 + k / 4 % 2 * 8 + k / 8 * 4];
    for (int j = 0; j < 4; ++j) {
      Wide x = {row[4 * j], row[4 * j + 1], row[4 * j + 2], row[4 * j + 3]};
      if (kGeneration == 3) x = flushed(x);  // Of bf16; no f16 is that small.
      to[k][j] = {x, only(x != 0, larger(power_of_two(x), all(is_bf16 ? kSmallestNormal : 0x1p-14)))};
    }
  }
}

}  // namespace detail

// d[i][j] += a[k][i] * b[k][j], as RDNA3 or RDNA4 does it in wave32. The operands hold f16 or bf16 values,
// and k is numbered as in AMD's layout tables. The bits of a NaN are not the card's.
template <int kGeneration>
inline void multiply(float (&d)[16][16], const float (&a)[16][16], const float (&b)[16][16], bool is_bf16) {
  static_assert(kGeneration == 3 || kGeneration == 4);
  using namespace detail;
  constexpr int kStep = kGeneration == 3 ? 2 : 4;
  Scaled rows[16][4], columns[16][4];
  widen<kGeneration>(rows, a, is_bf16);
  widen<kGeneration>(columns, b, is_bf16);
  for (int k = 0; k < 16; k += kStep) {
    for (int i = 0; i < 16; ++i) {
      Scaled row[kStep];
      for (int s = 0; s < kStep; ++s) {
        row[s] = {all(rows[k + s][i / 4].value[i % 4]), all(rows[k + s][i / 4].power[i % 4])};
      }
      for (int j = 0; j < 4; ++j) {
        Narrow narrow;
        __builtin_memcpy(&narrow, &d[i][4 * j], sizeof narrow);
        const Wide sum = __builtin_convertvector(narrow, Wide);
        Wide plain = sum;
        Scaled products[kStep];
#pragma GCC unroll 4
        for (int s = 0; s < kStep; ++s) {
          products[s] = {row[s].value * columns[k + s][j].value, row[s].power * columns[k + s][j].power};
          plain += products[s].value;
        }
        const Wide total = kGeneration == 3 ? rdna3_step(sum, products) : rdna4_step(sum, products);
        // Infinities and NaN follow IEEE's rules.
        narrow = __builtin_convertvector(magnitude(plain) < __builtin_inf() ? total : plain, Narrow);
        __builtin_memcpy(&d[i][4 * j], &narrow, sizeof narrow);
      }
    }
  }
}

}  // namespace wmma
