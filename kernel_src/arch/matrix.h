// The wave's matrix unit: C[kM x kN] += A[kM x kK] * B[kN x kK]^T, with float sums. T is f16 or bf16, or one
// of the types of matrix_terms.h.
//
// `Matrix<T, kSize>` has the same members on every architecture; kSize is kM and kN.
//   A, B, C                     a lane's share of each operand; C is a Vec of kValues floats
//   kRows, row(slot), slot(e)   the rows of C that a lane holds, and which of them element e is in
//   column(e)                   the column of element e: column(0) plus the constant column_step(e)
//   kRun                        how many consecutive elements are consecutive columns
//   load_a, load_b              an operand from shared memory, stored with k contiguous
//   load_a_transposed,          the same, stored with m or n contiguous; slow unless
//   load_b_transposed           kLoadsTransposed
//   kPadding                    elements to add to a row in shared memory, so that those loads meet no
//                               bank conflict
//   multiply(c, a, b)
//   as_operand(c, step)         columns [step * kK, (step + 1) * kK) of C as the A of the next product
//   row_reduce(x, combine)      combines x over the lanes that share a row
#pragma once

#include "arch/matrix_terms.h"

namespace kd {

// Whether the instruction for T multiplies its subnormals too. As bf16 terms, those of f16 are normal.
template <class T>
inline constexpr bool kKeepsSubnormals =
    kHasMatrixInstruction<T> && !(kSame<T, f16> && KD_HAS_MATRIX_FLUSHES_SUBNORMALS);

// A lane's share of A is kPairs pairs of neighbours. Pair i is in row(pair_slot(i)), from pair_column(i) on.
// B holds the same elements as its pair number pair_of_b(i).
template <class T, int kSize, bool kNative = kHasMatrixInstruction<T>>
struct Matrix : Either<kNative, MatrixInstruction<T, kSize>, MatrixOfTerms<T, kSize>> {
  using Base = Either<kNative, MatrixInstruction<T, kSize>, MatrixOfTerms<T, kSize>>;
  using A = typename Base::A;
  using B = typename Base::B;
  using Pair = Either<kNative, u32, Vec<T, 2>>;
  static constexpr int kPairs = sizeof(typename MatrixInstruction<bf16, kSize>::A) / sizeof(u32);

  static KD_DEVICE Pair pair_of(T low, T high) { return bit_cast<Pair>(Vec<T, 2>{{low, high}}); }
  static KD_DEVICE void set_pair(A& operand, int i, const Pair& pair) {
    if constexpr (kNative) {
      operand[i] = pair;
    } else {
      Base::set_terms(operand, i, pair);
    }
  }

  template <bool kIsB, bool kTransposed>
  static KD_DEVICE A load_operand(const T* tile, int stride) {
    if constexpr (kNative && !kTransposed) {
      return kIsB ? Base::load_b(tile, stride) : Base::load_a(tile, stride);
#if KD_CDNA
    } else if constexpr (kNative) {
      return Base::template load_transposed<kIsB>(tile, stride);
#else
    } else if constexpr (kNative && Base::kLoadsTransposed) {
      return kIsB ? Base::load_b_transposed(tile, stride) : Base::load_a_transposed(tile, stride);
#endif
    } else {
      A operand;
      KD_UNROLL
      for (int i = 0; i < kPairs; ++i) {
#if KD_CDNA
        const int row = Base::template operand_row<kIsB>(), k = Base::pair_column(i);
#else
        const int row = Base::row(Base::pair_slot(i)), k = Base::pair_column(i);
#endif
        set_pair(operand, kIsB ? Base::pair_of_b(i) : i,
                 kTransposed ? pair_of(tile[k * stride + row], tile[(k + 1) * stride + row])
                             : load<Pair>(tile + row * stride + k));
      }
      return operand;
    }
  }
  static KD_DEVICE A load_a(const T* tile, int stride) { return load_operand<false, false>(tile, stride); }
  static KD_DEVICE B load_b(const T* tile, int stride) { return load_operand<true, false>(tile, stride); }
  static KD_DEVICE A load_a_transposed(const T* tile, int stride) {
    return load_operand<false, true>(tile, stride);
  }
  static KD_DEVICE B load_b_transposed(const T* tile, int stride) {
    return load_operand<true, true>(tile, stride);
  }
};

}  // namespace kd
