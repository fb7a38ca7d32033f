// Plain C++ for programs.py: the same text serves the GPU's compiler and the host's.
#ifdef __clang__
#pragma clang fp contract(off)
#endif

namespace programs {
using kd::bit_cast, kd::i16, kd::i32, kd::i64, kd::i8, kd::u16, kd::u32, kd::u64, kd::u8;

using Half = _Float16;
using Halves = Half __attribute__((vector_size(4)));
using Shorts = i16 __attribute__((vector_size(4)));
using Floats = float __attribute__((vector_size(8)));

KD_DEVICE u64 join(u32 high, u32 low) { return u64(high) << 32 | low; }
KD_DEVICE float fabs(float x) { return __builtin_fabsf(x); }
KD_DEVICE float fused(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
KD_DEVICE float least(float x, float y) { return __builtin_fminf(x, y); }
KD_DEVICE float most(float x, float y) { return __builtin_fmaxf(x, y); }
KD_DEVICE Halves pair(Half low, Half high) { return Halves{low, high}; }
template <class T>
KD_DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
KD_DEVICE T greater(T a, T b) {
  return a > b ? a : b;
}

// A result's bits. C++ leaves those of a NaN open.
template <class T>
KD_DEVICE u64 bits(T x) {
  return x;
}
KD_DEVICE u64 bits(Half x) { return x == x ? bit_cast<u16>(x) : 1; }
KD_DEVICE u64 bits(float x) { return x == x ? bit_cast<u32>(x) : 1; }
KD_DEVICE u64 bits(double x) { return x == x ? bit_cast<u64>(x) : 1; }
KD_DEVICE u64 bits(Shorts x) { return bit_cast<u32>(x); }
KD_DEVICE u64 bits(Halves x) { return join(bits(Half(x[1])), bits(Half(x[0]))); }
KD_DEVICE u64 bits(Floats x) { return join(bits(x[1]), bits(x[0])); }

// Three 64-bit inputs, seen as every type.
struct Variables {
  u64 A, B, C;
  u32 a = A, b = B, c = C;
  float x = bit_cast<float>(a), y = bit_cast<float>(b), z = bit_cast<float>(c);
  double X = bit_cast<double>(A), Y = bit_cast<double>(B), Z = bit_cast<double>(C);
  Halves H = bit_cast<Halves>(a), G = bit_cast<Halves>(b);
  Half h = H[0], g = G[0], k = H[1];
  Shorts S = bit_cast<Shorts>(a), T = bit_cast<Shorts>(b);
  Floats F = bit_cast<Floats>(A), E = bit_cast<Floats>(B);
};

// A copy that the GPU's compiler cannot see through, so that no expression borrows another's instructions.
template <bool kUniform>
KD_DEVICE u64 fresh(u64 x) {
#if !KD_EMULATED
  if constexpr (kUniform) asm volatile("" : "+s"(x));
  if constexpr (!kUniform) asm volatile("" : "+v"(x));
#endif
  return x;
}

// For the host's side of the builtins.
template <class A, class B>
KD_DEVICE u32 dot(u32 a, u32 b, u32 sum, int width) {
  for (int shift = 0; shift < 32; shift += width)
    sum += u32(A(a << shift) >> (32 - width)) * (B(b << shift) >> (32 - width));
  return sum;
}
KD_DEVICE float maximum(float x, float y) {
  return x != x || y != y ? x + y : x != y ? most(x, y) : x == 0 ? x + y : x;
}
KD_DEVICE float minimum(float x, float y) { return -maximum(-x, -y); }
KD_DEVICE Half toward_zero(float x) {
  return bit_cast<Half>(u16(bit_cast<u16>(Half(x)) - (fabs(Half(x)) > fabs(x))));
}
KD_DEVICE i32 within(i32 x, i32 low, i32 high) { return lesser(greater(x, low), high); }

// Lanes leave this loop at different times.
KD_DEVICE u32 collatz(u32 n) {
  u32 steps = 0;
  for (n = n % 1000 + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  return steps;
}

// Too large for registers: the array is in scratch memory.
KD_DEVICE u32 sorted_digest(u32 a, u32 b, u32 c) {
  i16 values[200];
  const u32 count = c % 8 + 192;
  for (u32 i = 0; i < count; ++i) values[i] = (a = a * 1664525 + b) >> 16;
  for (u32 i = 180; i < count; ++i) {
    for (u32 j = i; j > 170 && values[j] < values[j - 1]; --j) {
      const i16 moved = values[j];
      values[j] = values[j - 1], values[j - 1] = moved;
    }
  }
  return values[b % count] * 65536 + values[170 + a % 20];
}

// Small enough for registers, which are then indexed.
KD_DEVICE u32 in_registers(u32 a, u32 b, u32 c) {
  u32 values __attribute__((vector_size(128)));
  for (u32 i = 0; i < 32; ++i) values[i] = a * (i + 1) ^ b;
  values[b % 32] = c;
  return values[c % 32] + values[a % 32];
}

// The table is in the code object.
KD_DEVICE i32 table_lookup(u32 a) {
  static constexpr i8 kTable[19] = {3, -1, 4, -1, 5, -9, 2, -6, 5, -3, 5, -8, 9, -7, 9, -3, 2, -3, 8};
  return kTable[a % 19];
}

#if KD_EMULATED
inline
#else
static __attribute__((device, noinline))
#endif
    u32 called(u32 a, u32 b) {
  return a % 3 ? a * b + 1 : collatz(b);
}

KD_DEVICE u32 nested_loops(u32 a, u32 b) {
  u32 sum = 0;
  for (u32 i = 0; i < a % 7; ++i) {
    if ((b >> i & 3) == 0) continue;
    for (u32 j = i; j < b % 11; ++j) {
      sum = sum * 31 + j;
      if (sum % 13 == 0) return ~sum;
    }
  }
  return sum;
}

KD_DEVICE u32 by_cases(u32 a, u32 b, u32 c) {
  switch (a % 9) {
    case 0:
      return b / (c | 1);
    case 1:
      b = collatz(c);
      [[fallthrough]];
    case 4:
      return b * c;
    case 7:
      return nested_loops(b, c);
  }
  return a;
}

}  // namespace programs
