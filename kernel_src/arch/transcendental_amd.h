// The C library's functions for AMD GPUs, with no device library. Those that kernels spend their time in have
// a float form; for the others a float goes through double. Polynomials are Taylor's or Chebyshev fits.
#pragma once

#include "arch/math.h"

namespace kd::amd {

constexpr double kInfinity = __builtin_inf(), kNan = __builtin_nan("");

// A number as the sum of its nearest double and the rest.
struct Wide {
  double high, low;
};
constexpr Wide kWideLn2 = {0.6931471805599453, 2.3190468138462996e-17};
constexpr Wide kWideLn10 = {2.302585092994046, -2.1707562233822494e-16};
constexpr Wide kHalfPi = {1.5707963267948966, 6.123233995736766e-17};

// For |a| >= |b|.
KD_DEVICE Wide exact_sum(double a, double b) {
#pragma clang fp contract(off)
  const double sum = a + b;
  return {sum, b - (sum - a)};
}

KD_DEVICE Wide product(Wide a, Wide b) {
#pragma clang fp contract(off)
  const double high = a.high * b.high;
  return {high, fma(a.high, b.high, -high) + fma(a.high, b.low, a.low * b.high)};
}

// The highest power's coefficient comes first.
template <class T, class... Rest>
KD_DEVICE T polynomial(T x, T sum, Rest... coefficients) {
  ((sum = fma(sum, x, coefficients)), ...);
  return sum;
}

// The sum of x^k * coefficient(k), for k below kTerms.
template <int kTerms, class Coefficient>
KD_DEVICE double series(double x, Coefficient coefficient) {
  double sum = 0;
  KD_UNROLL
  for (int k = kTerms - 1; k >= 0; --k) sum = fma(sum, x, coefficient(k));
  return sum;
}

KD_DEVICE double inverse_factorial(int n) {
  constexpr double kFactorials[] = {1,
                                    1,
                                    2,
                                    6,
                                    24,
                                    120,
                                    720,
                                    5040,
                                    40320,
                                    362880,
                                    3628800,
                                    39916800,
                                    479001600,
                                    6227020800,
                                    87178291200,
                                    1307674368000,
                                    20922789888000,
                                    355687428096000};
  return 1 / kFactorials[n];
}

// Exponentials

// e^x is (1 + rest) * 2^exponent.
struct Power {
  double rest;
  int exponent;
};

KD_DEVICE Power power_of_e(Wide x) {
  if (abs(x.high) > 1000) return {0, x.high > 0 ? 2000 : -2000};
  const double whole = rint(x.high * 1.4426950408889634);
  const double r = fma(-whole, kWideLn2.high, x.high) + fma(-whole, kWideLn2.low, x.low);
  return {fma(r * r, series<12>(r, [](int k) { return inverse_factorial(k + 2); }), r),
          whole == whole ? int(whole) : 0};
}

KD_DEVICE double exp(Wide x, int more_exponent = 0) {
  const Power power = power_of_e(x);
  return __builtin_ldexp(1 + power.rest, power.exponent + more_exponent);
}

KD_DEVICE double exp(double x) { return exp(Wide{x, 0}); }
KD_DEVICE double exp2(double x) { return exp(product({x, 0}, kWideLn2)); }
KD_DEVICE double exp10(double x) { return exp(product({x, 0}, kWideLn10)); }
KD_DEVICE float exp(float x) { return __builtin_expf(x); }
KD_DEVICE float exp2(float x) { return __builtin_exp2f(x); }

KD_DEVICE double expm1(double x) {
  const Power power = power_of_e({x, 0});
  if (power.exponent > 60) return __builtin_ldexp(1 + power.rest, power.exponent);
  const double scale = __builtin_ldexp(1., power.exponent);
  return x == 0 ? x : fma(scale, power.rest, scale - 1);
}

// Logarithms and powers

// To about 2^-63, which pow needs. With x = m * 2^e and m near 1, log(m) is 2 atanh((m - 1) / (m + 1)).
KD_DEVICE Wide wide_log(double x) {
#pragma clang fp contract(off)
  if (!(x > 0 && x < kInfinity)) return {x == 0 ? -kInfinity : x > 0 ? x : kNan, 0};
  const double fraction = __builtin_amdgcn_frexp_mant(x);
  const bool is_small = fraction < 0.7071067811865476;
  const double f = (is_small ? 2 * fraction : fraction) - 1, e = __builtin_amdgcn_frexp_exp(x) - is_small;
  const double quotient = f / (2 + f);
  const Wide s = {quotient, fma(-quotient, f, f - 2 * quotient) * (0.5 - 0.5 * quotient)};
  const Wide square = product(s, s);
  const double later = square.high * series<12>(square.high, [](int k) { return 2. / (2 * k + 5); });
  const Wide factor = exact_sum(2. / 3, later + 3.700743415417188e-17);
  const Wide tail = product(product(square, s), factor), whole = product({e, 0}, kWideLn2);
  const Wide part = exact_sum(2 * s.high, tail.high), sum = exact_sum(whole.high, part.high);
  return exact_sum(sum.high, sum.low + (part.low + (2 * s.low + tail.low + whole.low)));
}

KD_DEVICE double log_to_base(double x, Wide log_of_base) {
  const Wide natural = wide_log(x);
  const double quotient = natural.high / log_of_base.high;
  const double rest =
      fma(-quotient, log_of_base.high, natural.high) + fma(-quotient, log_of_base.low, natural.low);
  return abs(quotient) < kInfinity ? fma(rest, 1 / log_of_base.high, quotient) : quotient;
}

KD_DEVICE double log(double x) { return wide_log(x).high; }
KD_DEVICE double log2(double x) { return log_to_base(x, kWideLn2); }
KD_DEVICE double log10(double x) { return log_to_base(x, kWideLn10); }
KD_DEVICE float log(float x) { return __builtin_logf(x); }
KD_DEVICE float log2(float x) { return __builtin_log2f(x); }
KD_DEVICE float log10(float x) { return __builtin_log10f(x); }

KD_DEVICE double log1p(double x) {
  const double sum = 1 + x;
  return sum == 1 || x == kInfinity ? x : sum == 0 ? -kInfinity : log(sum) + (x - (sum - 1)) / sum;
}

KD_DEVICE double pow(double x, double y) {
  if (x == 1 || y == 0 || (x == -1 && abs(y) == kInfinity)) return 1;
  const bool whole = rint(y) == y, odd = whole && rint(0.5 * y) != 0.5 * y;
  if (x < 0 && x > -kInfinity && !whole) return kNan;
  const double size = exp(product(wide_log(abs(x)), {y, 0}));
  return odd ? __builtin_copysign(size, x) : size;
}

KD_DEVICE double cbrt(double x) {
  return __builtin_copysign(exp(product(wide_log(abs(x)), {1. / 3, 1.850371707708594e-17})), x);
}

KD_DEVICE double rsqrt(double x) { return 1 / __builtin_sqrt(x); }
KD_DEVICE float rsqrt(float x) { return x < 0x1p-126f ? fast_rsqrt(x * 0x1p32f) * 0x1p16f : fast_rsqrt(x); }

KD_DEVICE double hypot(double a, double b) {
  if (abs(a) == kInfinity || abs(b) == kInfinity) return kInfinity;
  const int e = __builtin_amdgcn_frexp_exp(__builtin_fmax(abs(a), abs(b)));
  a = __builtin_ldexp(a, -e), b = __builtin_ldexp(b, -e);
  return __builtin_ldexp(__builtin_sqrt(fma(a, a, b * b)), e);
}

// Long division, 40 bits at a time. Each step is exact.
KD_DEVICE double fmod(double a, double b) {
  double rest = abs(a);
  if (!(rest < kInfinity && abs(b) > 0)) return kNan;
  while (rest >= abs(b)) {
    const int gap = __builtin_amdgcn_frexp_exp(rest) - __builtin_amdgcn_frexp_exp(b);
    const double step = __builtin_ldexp(abs(b), gap > 40 ? gap - 40 : 0);
    rest = fma(-rint(rest / step), step, rest);
    if (rest < 0) rest += step;
  }
  return __builtin_copysign(rest, a);
}

// Circular functions

// An angle as a number of right angles, and a rest of at most half of one.
struct Angle {
  double rest;
  int quadrant;
};

// Payne and Hanek's way: of 2 / pi, only 192 bits matter to the product with x, modulo 4.
KD_DEVICE Angle reduce_vast(double x) {
  static constexpr u64 kTwoOverPi[] = {0,
                                       0xa2f9836e4e441529,
                                       0xfc2757d1f534ddc0,
                                       0xdb6295993c439041,
                                       0xfe5163abdebbc561,
                                       0xb7246e3a424dd2e0,
                                       0x06492eea09d1921c,
                                       0xfe1deb1cb129a73e,
                                       0xe88235f52ebb4484,
                                       0xe99c7026b45f7e41,
                                       0x3991d639835339f4,
                                       0x9c845f8bbdf9283b,
                                       0x1ff897ffde05980f,
                                       0xef2f118b5a0a6d1f,
                                       0x6d367ecf27cb09b7,
                                       0x4f463f669e5fea2d,
                                       0x7527bac7ebe5f17b,
                                       0x3d0739f78a5292ea,
                                       0x6bfb5fb11f8d5d08,
                                       0x56033046fc7b6bab};
  using u128 = unsigned __int128;
  const u64 bits = bit_cast<u64>(x), digits = (bits & ((u64(1) << 52) - 1)) | u64(1) << 52;
  const int skipped = int(bits >> 52) - 1075 + 62, shift = skipped % 64;
  const auto word = [&](int i) {
    const u64* at = kTwoOverPi + skipped / 64 + i;
    return at[0] << shift | at[1] >> 1 >> (63 - shift);
  };
  const u128 turns = (u128(digits * word(0)) << 64) + u128(digits) * word(1) + (u128(digits) * word(2) >> 64);
  const u128 rest = turns << 2;  // Signed, so that it counts from the nearest right angle.
  const double fraction = fma(double(u64(rest)), 0x1p-128, double(i64(rest >> 64)) * 0x1p-64);
  return {fraction * kHalfPi.high, int(turns >> 126) + int(rest >> 127)};
}

// Of an x that is not negative.
KD_DEVICE Angle reduce(double x) {
  if (!(x < 0x1p30)) return x < kInfinity ? reduce_vast(x) : Angle{kNan, 0};
  const double whole = rint(x * 0.6366197723675814);
  return {fma(whole, 1.4973849048591698e-33, fma(-whole, kHalfPi.low, fma(-whole, kHalfPi.high, x))),
          int(whole)};
}

template <class T>
KD_DEVICE T sine(Angle angle) {
  constexpr int kTerms = sizeof(T) == 4 ? 5 : 8;
  const double r = angle.rest, s = -r * r;
  const double odd = fma(r * s, series<kTerms>(s, [](int k) { return inverse_factorial(2 * k + 3); }), r);
  const double even = series<kTerms + 1>(s, [](int k) { return inverse_factorial(2 * k); });
  const T size = angle.quadrant & 1 ? even : odd;
  return angle.quadrant & 2 ? -size : size;
}

template <class T>
KD_DEVICE T sin(T x) {
  const T value = sine<T>(reduce(abs(x)));
  return __builtin_signbit(x) ? -value : value;
}

template <class T>
KD_DEVICE T cos(T x) {
  const Angle angle = reduce(abs(x));
  return sine<T>({angle.rest, angle.quadrant + 1});
}

KD_DEVICE double tan(double x) { return sin(x) / cos(x); }

KD_DEVICE double atan2(double y, double x) {
  if (x != x || y != y) return kNan;
  const bool is_steep = abs(y) > abs(x);
  const double ratio = abs(x) == abs(y) ? x != 0 : abs((is_steep ? x : y) / (is_steep ? y : x));
  const bool is_large = ratio > 0.4142135623730951;
  const double t = is_large ? (ratio - 1) / (ratio + 1) : ratio, s = -t * t;
  double angle = fma(t * s, series<20>(s, [](int k) { return 1. / (2 * k + 3); }), t);
  if (is_large) angle = kHalfPi.high / 2 + (angle + kHalfPi.low / 2);
  if (is_steep) angle = kHalfPi.high + (kHalfPi.low - angle);
  if (__builtin_signbit(x)) angle = 2 * kHalfPi.high + (2 * kHalfPi.low - angle);
  return __builtin_copysign(angle, y);
}

KD_DEVICE double atan(double x) { return atan2(x, 1); }
KD_DEVICE double asin(double x) { return atan2(x, __builtin_sqrt(fma(-x, x, 1))); }
KD_DEVICE double acos(double x) { return atan2(__builtin_sqrt(fma(-x, x, 1)), x); }

// Hyperbolic functions

KD_DEVICE double cosh(double x) {
  const double half = exp(Wide{abs(x), 0}, -1);
  return half + 0.25 / half;
}

KD_DEVICE double sinh(double x) {
  const double t = expm1(abs(x));
  return __builtin_copysign(abs(x) > 40 ? cosh(x) : 0.5 * (t + t / (t + 1)), x);
}

KD_DEVICE double tanh(double x) {
  const double t = expm1(2 * abs(x));
  return __builtin_copysign(abs(x) > 20 ? 1 : t / (t + 2), x);
}

KD_DEVICE float tanh(float x) {
  const float size = abs(x), s = x * x;
  const float near =
      fma(size * s, polynomial(s, -0.006096714f, 0.02099718f, -0.053850908f, 0.1333277f, -0.33333328f), size);
  const float far = fma(-2.f, fast_rcp(fast_exp2(size * (2 * kLog2e)) + 1), 1.f);
  return __builtin_copysignf(size < 0.625f ? near : far, x);
}

KD_DEVICE double asinh(double x) {
  const double size = abs(x);
  return __builtin_copysign(
      size > 0x1p30 ? log(size) + kWideLn2.high : log1p(size + x * x / (1 + __builtin_sqrt(fma(x, x, 1)))),
      x);
}

KD_DEVICE double acosh(double x) {
  const double t = x - 1;
  return x < 1 ? kNan : x > 0x1p30 ? log(x) + kWideLn2.high : log1p(t + __builtin_sqrt(fma(t, t, 2 * t)));
}

KD_DEVICE double atanh(double x) { return __builtin_copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x); }

// The error function

// Below 0.5.
KD_DEVICE double erf_near(double x) {
  return x *
         series<13>(-x * x, [](int k) { return 1.1283791670955126 * inverse_factorial(k) / (2 * k + 1); });
}

// From 0.5 on. The fit is of erfc(x) e^(x^2) (1 + 2x).
KD_DEVICE double erfc_far(double x) {
  const double fit =
      polynomial((x - 4) / (x + 4), 7.816564782578472e-08, 3.255568232579796e-08, -7.92559554487619e-07,
                 3.408787810788193e-07, 5.691216998858842e-06, -1.1252166840766115e-05,
                 -2.439328736587321e-05, 0.00015063350719578947, -0.0001992576930081654,
                 -0.0007577761857464593, 0.005031970029346184, -0.016197733623864206, 0.037167515546331256,
                 -0.0663303658496704, 0.09373283499691547, -0.10103906603465856, 0.06809705425475861,
                 0.015379652102591625, -0.13962111684056328, 1.2329951186255526);
  return x > 28 ? 0 : fit / fma(2, x, 1) * exp(product({-x, 0}, {x, 0}));
}

KD_DEVICE double erf(double x) {
  return abs(x) < 0.5 ? erf_near(x) : __builtin_copysign(1 - erfc_far(abs(x)), x);
}

KD_DEVICE double erfc(double x) {
  const double far = erfc_far(abs(x));
  return abs(x) < 0.5 ? 1 - erf_near(x) : x < 0 ? 2 - far : far;
}

// From 1 on, the fit is of log2(erfc(x)).
KD_DEVICE float erf(float x) {
  const float size = abs(x);
  const float near = fma(size,
                         polynomial(x * x, 7.875875e-05f, -0.00080168643f, 0.0051890872f, -0.026854211f,
                                    0.11283594f, -0.37612626f, 0.12837917f),
                         size);
  const float far = 1 - fast_exp2(polynomial(min(size, 4.f) - 1, 2.3619102e-06f, -4.755243e-05f,
                                             0.00046200803f, -0.00296373f, 0.014539204f, -0.059981115f,
                                             -1.216343f, -3.8072257f, -2.6684167f));
  return __builtin_copysignf(size >= 1 ? far : near, x);
}

}  // namespace kd::amd
