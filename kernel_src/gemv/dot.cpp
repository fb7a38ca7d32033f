// 8-bit weights times 8-bit vectors, with dot-product instructions. The sums are exact.
//
// A block takes kRows rows and kVectors vectors; a thread takes every kThreads-th piece of 16 bytes.
#include "arch/quantized.h"
#include "arch/streaming.h"
#include "gemv/common.h"

namespace kd::gemv {

KD_CONSTANT(kVectors, 1);  // In one pass over the weights.
KD_CONSTANT(kDepth, 2);    // The steps along a row whose loads are under way at once.
KD_CONSTANT(kRows, 4);
KD_CONSTANT(kPrefetchBytes, 0);  // Of each row, while the launch ahead ends.

struct Params : Problem {
  u32 x_flip;
  int symmetric;       // Both zero points are 0.
  int aligned_pieces;  // So many of each row are whole and aligned.
};

using Piece = Vec<u32, 4>;

// Sums of [row][vector]; row kRows and vector kVectors are all ones, which gives the sums of x and of w.
constexpr int kColumns = kVectors + 1, kSums = (kRows + 1) * kColumns - 1;
// A product is at most 2^14, so 32 bits hold a wave's sum over this many of the block's pieces.
constexpr int kStretch = (1 << 16) / 16 * kWaves;

// Piece `piece` of a row of any alignment, as signed bytes, with zeros past the end.
KD_DEVICE Piece read_anywhere(const u8* row, int length, int piece, u32 flip) {
  const u8* from = row + piece * 16;
  const int shift = int(reinterpret_cast<u64>(from) % 4), left = length - piece * 16;
  if (piece > 0 && left >= 20) {
    const auto word = [&](int i) { return load<u32>(from - shift + 4 * i); };
    const auto shifted = [&](int i) { return word_between(word(i), word(i + 1), 8 * shift) ^ flip; };
    return {{shifted(0), shifted(1), shifted(2), shifted(3)}};
  }
  u64 low = 0, high = 0;
  KD_NO_UNROLL
  for (int i = min(left, 16) - 1; i >= 0; --i) {
    high = high << 8 | low >> 56;
    low = low << 8 | u8(from[i] ^ flip);
  }
  return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
}

KD_DEVICE Piece flipped(Piece piece, u32 flip) {
  return {{piece[0] ^ flip, piece[1] ^ flip, piece[2] ^ flip, piece[3] ^ flip}};
}

KD_DEVICE void add_products(int& sum, const Piece& a, const Piece& b) {
  KD_UNROLL
  for (int i = 0; i < 4; ++i) sum = dot4(a[i], b[i], sum);
}

KD_DEVICE void accumulate(int (&sums)[kSums], const Piece (&w)[kRows], const Piece (&x)[kVectors],
                          bool symmetric) {
  KD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    add_products(sums[i / kVectors * kColumns + i % kVectors], w[i / kVectors], x[i % kVectors]);
  if (symmetric) return;  // The other sums would be multiplied by zero.
  const Piece ones = {{0x01010101, 0x01010101, 0x01010101, 0x01010101}};
  KD_UNROLL
  for (int row = 0; row < kRows; ++row) add_products(sums[row * kColumns + kVectors], w[row], ones);
  KD_UNROLL
  for (int vector = 0; vector < kVectors; ++vector)
    add_products(sums[kRows * kColumns + vector], x[vector], ones);
}

// Rows and vectors past the last repeat it.
struct Operands {
  const Params& p;
  int first_row, first_vector;

  KD_DEVICE const u8* row(int i) const { return p.weight + min(first_row + i, p.rows - 1) * p.weight_stride; }
  KD_DEVICE const u8* vector(int i) const {
    return static_cast<const u8*>(p.x) + min(first_vector + i, p.vectors - 1) * p.x_stride;
  }
};

// This thread's pieces from `begin` to `end`.
KD_DEVICE void sum_pieces(int (&sums)[kSums], const Operands& operands, int begin, int end) {
  const Params& p = operands.p;
  const int aligned_end = min(end, p.aligned_pieces);
  int piece = begin + thread_id();
  KD_NO_UNROLL
  while (piece < aligned_end) {
    Piece w[kDepth][kRows], x[kDepth][kVectors];
    KD_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      const int at = (piece + d * kThreads) * 16;
      if (d > 0 && at >= aligned_end * 16) continue;
      KD_UNROLL
      for (int i = 0; i < kRows; ++i) w[d][i] = read_once(operands.row(i) + at);
      KD_UNROLL
      for (int i = 0; i < kVectors; ++i) x[d][i] = load<Piece>(operands.vector(i) + at);
    }
    KD_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      if (d > 0 && piece >= aligned_end) continue;
      KD_UNROLL
      for (Piece& each : w[d]) each = flipped(each, p.weight_flip);
      KD_UNROLL
      for (Piece& each : x[d]) each = flipped(each, p.x_flip);
      accumulate(sums, w[d], x[d], p.symmetric);
      piece += kThreads;
    }
  }
  KD_NO_UNROLL
  for (; piece < end; piece += kThreads) {
    Piece w[kRows], x[kVectors];
    KD_UNROLL
    for (int i = 0; i < kRows; ++i) w[i] = read_anywhere(operands.row(i), p.length, piece, p.weight_flip);
    KD_UNROLL
    for (int i = 0; i < kVectors; ++i) x[i] = read_anywhere(operands.vector(i), p.length, piece, p.x_flip);
    accumulate(sums, w, x, p.symmetric);
  }
}

KD_KERNEL(gemv_dot) {
  static_assert(kSums <= kThreads);
  const int row_block = p.passes.divide(block_x());
  const Operands operands = {p, row_block * kRows, (block_x() - row_block * p.passes.value) * kVectors};

  // The weights can be on their way while the launch ahead ends.
  if (kPrefetchBytes > 0 && thread_id() < kRows && p.aligned_pieces > 0) {
    prefetch_range(operands.row(thread_id()), min(p.aligned_pieces * 16, kPrefetchBytes));
  }
  await_previous_launch();
  allow_next_launch();

  i64* totals = reinterpret_cast<i64*>(shared_memory());
  int* partial = reinterpret_cast<int*>(totals + kSums);
  const int pieces = ceil_div(p.length, 16);
  i64 total = 0;
  KD_NO_UNROLL
  for (int begin = 0; begin < pieces; begin += kStretch) {
    int sums[kSums] = {};
    sum_pieces(sums, operands, begin, min(begin + kStretch, pieces));
    KD_UNROLL
    for (int s = 0; s < kSums; ++s) {
      const int sum = wave_sum(sums[s]);
      if (lane_id() == 0) partial[wave_id() * kSums + s] = sum;
    }
    sync_block();
    if (thread_id() < kSums) {
      KD_UNROLL
      for (int wave = 0; wave < kWaves; ++wave) total += partial[wave * kSums + thread_id()];
      totals[thread_id()] = total;
    }
    sync_block();
  }

  const int r = thread_id() % kRows, v = thread_id() / kRows;
  const int row = operands.first_row + r, vector = operands.first_vector + v;
  if (v >= kVectors || row >= p.rows || vector >= p.vectors) return;
  p.y[vector * p.y_strides[0] + row * p.y_strides[1]] =
      integer_output(p, totals[r * kColumns + v], row_line(p, row, totals[r * kColumns + kVectors]),
                     vector_line(p, vector, totals[kRows * kColumns + v], p.x_flip));
}

}  // namespace kd::gemv
