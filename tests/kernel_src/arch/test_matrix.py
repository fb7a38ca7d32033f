"""`Matrix`, the portable face of the matrix instructions."""

import numpy as np
import pytest
from dispatcher_emu import sanitize

from tests.kernel_src.conversions import HALVES
from tests.kernel_src.harness import arch_of, assert_whole_numbers, run

DEPTH = 64

# Attention in small: S = Q K^T, the sums of its rows, and O = S V with S taken from registers.
CHAIN = """
  using M = Matrix<T, kSize>;
  constexpr int kStride = kDepth + M::kPadding, kTile = kSize * kStride;
  T* shared = reinterpret_cast<T*>(shared_memory());
  for (int i = t; i < 4 * kSize * kDepth; i += kThreads) {
    shared[i / kDepth * kStride + i % kDepth] = p.data[i];
  }
  sync_block();
  typename M::C s = {}, o = {};
  for (int k = 0; k < kDepth; k += M::kK) {
    M::multiply(s, M::load_a(shared + k, kStride), M::load_b(shared + kTile + k, kStride));
  }
  for (int step = 0; step < kSize / M::kK; ++step) {
    M::multiply(o, M::as_operand(s, step), M::load_b(shared + 2 * kTile + step * M::kK, kStride));
  }
  typename M::C again = o;
  if (p.transposes) {
    again = {};
    for (int step = 0; step < kSize / M::kK; ++step) {
      const T* rows = shared + 3 * kTile + step * M::kK * kStride;
      M::multiply(again, M::as_operand(s, step), M::load_b_transposed(rows, kStride));
    }
  }
  float sums[M::kRows] = {};
  for (int e = 0; e < M::kValues; ++e) sums[M::slot(e)] += s[e];
  for (float& sum : sums) sum = M::row_reduce(sum, [](float a, float b) { return a + b; });
  for (int e = 0; e < M::kValues; ++e) {
    float* out = p.out + M::row(M::slot(e)) * kSize + M::column(e);
    const int first = e / M::kRun * M::kRun;
    const bool in_run = M::slot(e) == M::slot(first) && M::column(e) == M::column(first) + e - first;
    const float results[] = {s[e], o[e], again[e], sums[M::slot(e)], float(in_run)};
    for (int i = 0; i < 5; ++i) out[i * kSize * kSize] = results[i];
  }"""


def sizes_of(target):
    return (16, 32) if arch_of(target).matrix == "mfma" else (16,)


def run_chain(target, size, dtype, transposes=1):
    q, k, v, _ = data = np.random.default_rng(0).integers(-2, 3, (4, size, DEPTH))
    data[3, :, :size] = v[:, :size].T
    out = np.full((5, size, size), np.nan, np.float32)
    options = {"threads": arch_of(target).wave_size, "shared": 4 * size * (DEPTH + 16) * 2}
    options |= {"constants": {"T": dtype, "kSize": size, "kDepth": DEPTH}, "includes": ["arch/matrix.h"]}
    run(target, CHAIN, **options, data=data.astype(dtype), out=out, transposes=transposes)
    return out, q @ k.T, v[:, :size].T


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_product_feeds_the_next_from_registers(any_target, dtype):
    for size in sizes_of(any_target):
        out, s, v = run_chain(any_target, size, dtype)
        sums = s.sum(axis=1, keepdims=True).repeat(size, axis=1)
        assert_whole_numbers(any_target, out, [s, s @ v, s @ v, sums, np.ones_like(s)])


@pytest.mark.parametrize("arch", ["sm_80", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_the_padding_frees_operand_loads_of_bank_conflicts(arch):
    for size in sizes_of(f"emu:{arch}"):
        with sanitize() as report:
            run_chain(f"emu:{arch}", size, HALVES[0], transposes=int(arch == "sm_80"))
        reads = [access for access in report.shared_accesses if not access.writes]
        assert len(reads) >= 2
        assert max(access.ways for access in reads) == 1, report


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_thin_product(any_target, dtype):
    a, b = (np.random.default_rng(rows).integers(-9, 9, (rows, 16)) for rows in (16, 8))
    out = np.full((16, 8), np.nan, np.float32)
    body = """
      using M = ThinMatrix<T>;
      using Quarter = M::Quarter;
      Quarter a[M::kRows][M::kQuarters], b[M::kQuarters];
      for (int i = 0; i < M::kQuarters; ++i) {
        for (int s = 0; s < M::kRows; ++s) a[s][i] = load<Quarter>(p.a + M::row(s) * 16 + M::quarter(i) * 4);
        b[i] = load<Quarter>(p.b + M::b_column() * 16 + M::quarter(i) * 4);
      }
      M::C c = {};
      M::multiply(c, a, b);
      for (int e = 0; e < M::kRows * M::kRun; ++e) {
        p.out[M::row(e / M::kRun) * 8 + M::first_column() + e % M::kRun] = c[e];
      }"""
    options = {"threads": arch_of(any_target).wave_size, "includes": ["arch/matrix_thin.h"]}
    run(any_target, body, **options, constants={"T": dtype}, a=a.astype(dtype), b=b.astype(dtype), out=out)
    assert_whole_numbers(any_target, out, a @ b.T)
