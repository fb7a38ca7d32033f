"""Products of tiles, with the loads and stores around them, and the rule for types with no instruction."""

import numpy as np
import pytest

from dispatcher import CompileError
from dispatcher.plugin import DATA_TYPES
from tests.kernel_src.harness import adds_exactly, arch_of, assert_whole_numbers, run

INCLUDES = ["tile/copy.h", "tile/product.h"]
M, K, N = 32, 48, 64

# `a` and `b` go to shared memory both as they are and transposed. The last product takes `a` from registers.
EVERY_FORM = """
  struct Shared {
    SharedTile<T, 32, 48> a;
    SharedTile<T, 48, 32> a_t;
    SharedTile<T, 48, 64> b;
    SharedTile<T, 64, 48> b_t;
  }& s = *reinterpret_cast<Shared*>(shared_memory());
  const auto in = [](const T* first, int rows, int columns, int row_stride, int column_stride) {
    return global_tile<64>(EvenRows<const T>{first, row_stride}, rows, columns, column_stride, false);
  };
  load_async(s.a, in(p.a, 32, 48, 48, 1)), load_async(s.a_t, in(p.a, 48, 32, 1, 48));
  load_async(s.b, in(p.b, 48, 64, 64, 1)), load_async(s.b_t, in(p.b, 64, 48, 1, 64));
  sync_block();
  RegisterTile<T, 32, 48, kSize> held;
  load(held, in(p.a, 32, 48, 48, 1), 0);
  Accumulator<32, 64, kSize> sums[3] = {};
  multiply_add(sums[0], s.a, transposed(s.b_t));
  multiply_add(sums[1], transposed(s.a_t), s.b);
  multiply_add(sums[2], held, s.b);
  for (int i = 0; i < 3; ++i) {
    sums[i].map([&](float sum, int row, int column) { return p.out[(i * 32 + row) * 64 + column] = sum; });
  }"""


def every_form(target, a, b, size=16):
    out = np.full((3, M, N), np.nan, np.float32)
    options = {"threads": arch_of(target).wave_size, "shared": 2**16 - 1024, "includes": INCLUDES}
    run(target, EVERY_FORM, **options, constants={"T": a.dtype, "kSize": size}, a=a, b=b, out=out)
    return out


def test_either_operand_may_be_transposed(any_target):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (M, K)), rng.integers(-9, 9, (K, N))
    size = 32 if arch_of(any_target).name == "gfx942" else 16
    out = every_form(any_target, a.astype(DATA_TYPES["bf16"]), b.astype(DATA_TYPES["bf16"]), size)
    assert_whole_numbers(any_target, out, [a @ b] * 3)


def test_float32_keeps_its_accuracy(any_target):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((M, K), np.float32), rng.standard_normal((K, N), np.float32)
    a[0] *= 1e30  # Beyond float16.
    exact, magnitude = a.astype(float) @ b, np.abs(a).astype(float) @ np.abs(b)
    # Two terms of bf16 would be near 2^-16.
    assert (np.abs(every_form(any_target, a, b) - exact) / magnitude).max() < 2**-21


@pytest.mark.parametrize(("dtype", "high"), [(np.int8, 128), (np.int16, 590)])
def test_integers_are_exact_while_float32_holds_their_sums(target, dtype, high):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-high, high, (M, K)), rng.integers(-high, high, (K, N))
    out = every_form(target, a.astype(dtype), b.astype(dtype))
    np.testing.assert_allclose(out, [a @ b] * 3, rtol=0, atol=0 if adds_exactly(target) else 1)


def test_sums_become_the_next_left_operand(target):
    body = """
      auto& b = *reinterpret_cast<SharedTile<float, 32, 32>*>(shared_memory());
      load_async(b, global_tile<32>(EvenRows<const float>{p.b, 32}, 32, 32, 1, true));
      commit_copies(), wait_copies<0>(), sync_block();
      Accumulator<16, 32> square = {}, cube = {};
      multiply_add(square, rows_of<16>(b, 16), b);
      multiply_add(cube, convert<float>(square), b);
      for (int slot = 0; slot < cube.kSlots; ++slot)
        store_row<true>(p.out + cube.row(slot) * 32, 1, 32, true, cube, slot, 1.f);"""
    b, out = np.random.default_rng(0).random((32, 32), np.float32), np.zeros((16, 32), np.float32)
    run(target, body, threads=arch_of(target).wave_size, shared=8192, includes=INCLUDES, b=b, out=out)
    np.testing.assert_allclose(out, b[16:].astype(float) @ b @ b, rtol=1e-6)


def test_the_thin_product_does_not_round_float32(target):
    body = """
      using M = ThinProduct<float>::Unit;
      ThinProduct<float> product;
      for (int q = 0; q < M::kQuarters; ++q)
        product.set_b(q, reinterpret_cast<const u32*>(p.b) + M::b_column() * 16 + M::quarter(q) * 4);
      M::C sums = {};
      product.multiply_add(sums, [&](int slot, int q) {
        const float* a = p.a + M::row(slot) * 16 + M::quarter(q) * 4;
        return M::Quarter{{pack2<bf16>(a[0], a[2]), pack2<bf16>(a[1], a[3])}};
      });
      for (int e = 0; e < M::kRows * M::kRun; ++e)
        p.out[M::row(e / M::kRun) * 8 + M::first_column() + e % M::kRun] = sums[e];"""
    rng = np.random.default_rng(0)
    a, b = rng.integers(1, 9, (16, 16)).astype(np.float32), rng.random((8, 16), np.float32)
    out = np.zeros((16, 8), np.float32)
    run(target, body, threads=arch_of(target).wave_size, includes=["tile/thin.h"], a=a, b=b, out=out)
    np.testing.assert_allclose(out, a.astype(float) @ b.T, rtol=1e-6)


def test_a_type_that_float32_does_not_hold_is_refused():
    with pytest.raises(CompileError, match="a matrix holds f16, bf16, float, or integers"):
        every_form("emu:sm_80", np.zeros((M, K)), np.zeros((K, N)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int16", "int8"])
def test_explain_counts_the_terms_as_the_kernels_do(dtype):
    said = arch_of("emu:gfx90a").describe_products(dtype, keep_subnormals=True)
    terms = int(said.partition(", ")[2][:1] or 1)
    body = f"static_assert(kTerms<T> == {terms});"
    run("emu:gfx90a", body, constants={"T": np.dtype(dtype)}, includes=["arch/matrix.h"], unused=0)
