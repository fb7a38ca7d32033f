// Hopper's wgmma: four waves add A[64 x 16] * B[16 kTiles x 16]^T to their sums, asynchronously.
//
// Each wave has 16 rows, as kTiles fragments in the layout of mma. B is in shared memory; A is there too, or
// in registers. Neither the sums nor such an A may be touched between `multiply` and `wait_products`.
#pragma once

#include "arch/arch.h"
#if KD_EMULATED
#include <emu/hopper.h>
#if !KD_HAS_WGMMA
#error "this architecture has no wgmma"
#endif
#endif

namespace kd {

constexpr int kWarpgroupSize = 128;

// A matrix in shared memory, as TMA leaves it: rows of kRowBytes, swizzled unless that is 16, in panels
// `panel_bytes` apart. The panels matter to rows of 16 bytes, and to a transposed operand, whose rows run
// along m or n.
template <int kRowBytes = 128, bool kTransposed = false>
KD_DEVICE u64 describe_matrix(u32 address, u32 offset, u32 panel_bytes = 16) {
  static_assert(kRowBytes == 128 || kRowBytes == 64 || kRowBytes == 32 || kRowBytes == 16);
  constexpr u32 kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : kRowBytes == 32 ? 3 : 0;
  constexpr bool kSwapped = kTransposed && kSwizzle == 0;
  const u32 leading = kSwapped ? 8 * kRowBytes : panel_bytes, stride = kSwapped ? panel_bytes : 8 * kRowBytes;
  return u64(kSwizzle << 30 | stride >> 4) << 32 | ((address >> 4) + (offset >> 4 | leading >> 4 << 16));
}

#if KD_EMULATED
KD_DEVICE void begin_products() { emu::begin_products(); }
KD_DEVICE void commit_products() { emu::commit_products(); }

template <int kTiles>
KD_DEVICE void pin(Vec<float, 8> (&)[kTiles]) {}
template <int kTiles>
KD_DEVICE void pin(Vec<u32, 4> (&operands)[kTiles]) {
  emu::pin_operands(operands, sizeof operands);
}

template <int kPending>
KD_DEVICE void wait_products() {
  emu::wait_products(kPending);
}

template <int kTiles>
struct WarpgroupMatrix {
  static_assert(kTiles >= 1 && kTiles <= 16);
  template <class T, bool kTransposedB, bool kAccumulate, bool kTransposedA = false>
  static KD_DEVICE void multiply(Vec<float, 8>* d, u64 a, u64 b) {
    emu::start_product(
        {d->values, 16 * kTiles, kSame<T, bf16>, kAccumulate, kTransposedA, kTransposedB, nullptr, a, b});
  }
  template <class T, bool kTransposedB, bool kAccumulate>
  static KD_DEVICE void multiply(Vec<float, 8>* d, const Vec<u32, 4>& a, u64 b) {
    emu::start_product(
        {d->values, 16 * kTiles, kSame<T, bf16>, kAccumulate, false, kTransposedB, a.values, 0, b});
  }
};

#else
// Before a batch of products: makes earlier writes to their registers visible to them.
KD_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KD_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across this point.
template <int kTiles>
KD_DEVICE void pin(Vec<float, 8> (&sums)[kTiles]) {
  KD_UNROLL
  for (int i = 0; i < kTiles * 8; ++i) asm volatile("" : "+f"(sums[i / 8][i % 8])::"memory");
}
template <int kTiles>
KD_DEVICE void pin(Vec<u32, 4> (&operands)[kTiles]) {
  KD_UNROLL
  for (int i = 0; i < kTiles * 4; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

// Waits until at most kPending batches are under way.
template <int kPending>
KD_DEVICE void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Has multiply<T, kTransposedB, kAccumulate>(sums, a, b), for kTiles from 1 to 16. With A in shared
// memory, kTransposedA may follow.
template <int kTiles>
struct WarpgroupMatrix;

// Inline assembly wants every register spelt out, and numbers its operands.
#define KD_SUMS(i)                                                                                         \
  "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3]), "+f"(d[i][4]), "+f"(d[i][5]), "+f"(d[i][6]), \
      "+f"(d[i][7])
#define KD_NAMES_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define KD_NAMES_2 KD_NAMES_1 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KD_NAMES_3 KD_NAMES_2 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define KD_NAMES_4 KD_NAMES_3 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define KD_NAMES_5 KD_NAMES_4 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KD_NAMES_6 KD_NAMES_5 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KD_NAMES_7 KD_NAMES_6 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define KD_NAMES_8 KD_NAMES_7 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define KD_NAMES_9 KD_NAMES_8 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define KD_NAMES_10 KD_NAMES_9 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define KD_NAMES_11 KD_NAMES_10 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define KD_NAMES_12 KD_NAMES_11 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define KD_NAMES_13 KD_NAMES_12 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define KD_NAMES_14 KD_NAMES_13 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define KD_NAMES_15 KD_NAMES_14 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define KD_NAMES_16 KD_NAMES_15 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define KD_SUMS_1 KD_SUMS(0)
#define KD_SUMS_2 KD_SUMS_1, KD_SUMS(1)
#define KD_SUMS_3 KD_SUMS_2, KD_SUMS(2)
#define KD_SUMS_4 KD_SUMS_3, KD_SUMS(3)
#define KD_SUMS_5 KD_SUMS_4, KD_SUMS(4)
#define KD_SUMS_6 KD_SUMS_5, KD_SUMS(5)
#define KD_SUMS_7 KD_SUMS_6, KD_SUMS(6)
#define KD_SUMS_8 KD_SUMS_7, KD_SUMS(7)
#define KD_SUMS_9 KD_SUMS_8, KD_SUMS(8)
#define KD_SUMS_10 KD_SUMS_9, KD_SUMS(9)
#define KD_SUMS_11 KD_SUMS_10, KD_SUMS(10)
#define KD_SUMS_12 KD_SUMS_11, KD_SUMS(11)
#define KD_SUMS_13 KD_SUMS_12, KD_SUMS(12)
#define KD_SUMS_14 KD_SUMS_13, KD_SUMS(13)
#define KD_SUMS_15 KD_SUMS_14, KD_SUMS(14)
#define KD_SUMS_16 KD_SUMS_15, KD_SUMS(15)

#define KD_PRODUCT(type, tiles, n, accumulate, operands, ...)                                        \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #accumulate                                      \
               ", 0;\n"                                                                              \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" KD_NAMES_##tiles \
               "}, " operands ";\n}"                                                                 \
               : KD_SUMS_##tiles                                                                     \
               : "n"(int(kAccumulate)), "n"(int(kTransposedB)), "l"(b), __VA_ARGS__)
#define KD_EITHER_TYPE(...)          \
  if constexpr (kSame<T, bf16>) {    \
    KD_PRODUCT("bf16", __VA_ARGS__); \
  } else {                           \
    KD_PRODUCT("f16", __VA_ARGS__);  \
  }
#define KD_WGMMA(tiles, n, accumulate, transposed, b_, a0, a1, a2, a3)                                     \
  template <>                                                                                              \
  struct WarpgroupMatrix<tiles> {                                                                          \
    template <class T, bool kTransposedB, bool kAccumulate, bool kTransposedA = false>                     \
    static KD_DEVICE void multiply(Vec<float, 8>* d, u64 a, u64 b) {                                       \
      KD_EITHER_TYPE(tiles, n, accumulate, "%" #a0 ", %" #b_ ", p, 1, 1, %" #a1 ", %" #transposed, "l"(a), \
                     "n"(int(kTransposedA)))                                                               \
    }                                                                                                      \
    template <class T, bool kTransposedB, bool kAccumulate>                                                \
    static KD_DEVICE void multiply(Vec<float, 8>* d, const Vec<u32, 4>& a, u64 b) {                        \
      KD_EITHER_TYPE(tiles, n, accumulate,                                                                 \
                     "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_ ", p, 1, 1, %" #transposed,         \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                           \
    }                                                                                                      \
  };

KD_WGMMA(1, 16, 8, 9, 10, 11, 12, 13, 14)
KD_WGMMA(2, 32, 16, 17, 18, 19, 20, 21, 22)
KD_WGMMA(3, 48, 24, 25, 26, 27, 28, 29, 30)
KD_WGMMA(4, 64, 32, 33, 34, 35, 36, 37, 38)
KD_WGMMA(5, 80, 40, 41, 42, 43, 44, 45, 46)
KD_WGMMA(6, 96, 48, 49, 50, 51, 52, 53, 54)
KD_WGMMA(7, 112, 56, 57, 58, 59, 60, 61, 62)
KD_WGMMA(8, 128, 64, 65, 66, 67, 68, 69, 70)
KD_WGMMA(9, 144, 72, 73, 74, 75, 76, 77, 78)
KD_WGMMA(10, 160, 80, 81, 82, 83, 84, 85, 86)
KD_WGMMA(11, 176, 88, 89, 90, 91, 92, 93, 94)
KD_WGMMA(12, 192, 96, 97, 98, 99, 100, 101, 102)
KD_WGMMA(13, 208, 104, 105, 106, 107, 108, 109, 110)
KD_WGMMA(14, 224, 112, 113, 114, 115, 116, 117, 118)
KD_WGMMA(15, 240, 120, 121, 122, 123, 124, 125, 126)
KD_WGMMA(16, 256, 128, 129, 130, 131, 132, 133, 134)
#endif

// That wait, where it makes `sums` ready.
template <int kPending, int kTiles>
KD_DEVICE void wait_products(Vec<float, 8> (&sums)[kTiles]) {
  wait_products<kPending>();
  pin(sums);
}

}  // namespace kd
