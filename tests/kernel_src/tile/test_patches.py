"""A block's sums in patches, their way into shared memory, and into totals that many blocks add to."""

import numpy as np
import pytest

from tests.kernel_src.harness import arch_of, run

INCLUDES = ["tile/copy.h", "tile/patches.h", "tile/totals.h"]
BLOCKS = 3

# Each block adds (a b)^T a to the totals in its turn, and the last one reads them.
SQUARE = """
  struct Shared {
    SharedTile<f16, 16, 32> a;
    SharedTile<f16, 32, 48> b;
    SharedTile<f16, 16, 48> ab;
  }& s = *reinterpret_cast<Shared*>(shared_memory());
  load_async(s.a, global_tile<32>(EvenRows<const f16>{p.a + block_x() * 16 * 32, 32}, 16, 32, 1, false));
  load_async(s.b, global_tile<48>(EvenRows<const f16>{p.b, 48}, 32, 48, 1, false));
  sync_block();
  PatchedSums<16, 48> ab(uniform(wave_id()));
  add_product(ab, s.a, s.b);
  store(s.ab, ab);
  if (t == 0) await_turn(p.turn, block_x());
  sync_block();
  PatchedSums<48, 32> sums(ab.wave);
  add_product(sums, transposed(s.ab), s.a);
  const Totals<32> totals = {p.totals};
  if (sums.has_patch()) totals.add(sums.own, sums.first_row(), sums.first_column());
  fence_device(), sync_block();
  if (t == 0) end_turn(p.turn, block_x());
  if (block_x() < grid_x() - 1 || wave_id() > 0) return;
  Accumulator<48, 32> all = {};
  totals.read(all, 0, 0);
  all.map([&](float sum, int row, int column) { return p.out[row * 32 + column] = sum; });"""


@pytest.mark.parametrize("size", [1, 2**-16], ids=["normal", "subnormal"])
def test_blocks_add_their_products_up(any_target, size):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (BLOCKS, 16, 32)), rng.integers(-3, 4, (32, 48))
    out, totals = np.zeros((2, 48, 32), np.float32)
    turn = np.zeros(1, np.int32)
    options = {
        "threads": 4 * arch_of(any_target).wave_size,
        "grid": BLOCKS,
        "shared": 8192,
        "includes": INCLUDES,
    }
    run(
        any_target,
        SQUARE,
        **options,
        a=a.astype("f2"),
        b=(b * size).astype("f2"),
        totals=totals,
        turn=turn,
        out=out,
    )
    np.testing.assert_allclose(out / size, ((a @ b).mT @ a).sum(axis=0), rtol=0, atol=0.1)
    assert turn[0] == BLOCKS
