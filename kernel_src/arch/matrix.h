// The wave's matrix unit: C[kM x kN] += A[kM x kK] * B[kN x kK]^T, in 16 bits with float sums.
//
// `Matrix<T, kSize>` has the same members on every architecture; kSize is kM and kN.
//   A, B, C                     a lane's share of each operand; C is a Vec of kValues floats
//   kRows, row(slot), slot(e)   the rows of C that a lane holds, and which of them element e is in
//   column(e)                   the column of element e: column(0) plus the constant column_step(e)
//   kRun                        how many consecutive elements are consecutive columns
//   load_a, load_b              an operand from shared memory, stored with k contiguous
//   load_b_transposed           B stored with n contiguous; only where kLoadsTransposed
//   kPadding                    elements to add to a row in shared memory, so that those loads meet no
//                               bank conflict
//   multiply(c, a, b)
//   as_operand(c, step)         columns [step * kK, (step + 1) * kK) of C as the A of the next product
//   row_reduce(x, combine)      combines x over the lanes that share a row
#pragma once

#if KD_NVIDIA
#include "arch/matrix_mma.h"
#elif KD_CDNA
#include "arch/matrix_mfma.h"
#else
#include "arch/matrix_wmma.h"
#endif
