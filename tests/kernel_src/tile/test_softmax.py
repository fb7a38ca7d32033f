"""The online softmax, against the whole rows'."""

import numpy as np
import pytest

from tests.kernel_src.harness import arch_of, run

TILES = 5
# Each lane sums its own probabilities into `total`, which so must be rescaled as an output is.
ONLINE = """
  using Scores = Accumulator<16, 32>;
  OnlineSoftmax<Scores, kNatural> softmax;
  softmax.reset();
  Scores total = {}, scores = {};
  for (int tile = 0; tile < 5; ++tile) {
    scores.map([&](float, int row, int column) { return p.x[(row * 5 + tile) * 32 + column]; });
    if (p.speculates) {
      RegisterTile<f16, 16, 32> probabilities;
      softmax.update_speculatively(kLog2e, scores, probabilities, total, [](Scores&) {});
    } else {
      softmax.update(kLog2e, scores, total);
      for (int slot = 0; slot < Scores::kSlots; ++slot)
        for (int i = 0; i < Scores::kPerRow; ++i) total.at(slot, i) += scores.at(slot, i);
    }
  }
  for (int slot = 0; slot < Scores::kSlots; ++slot) {
    const Denominator denominator = softmax.denominator(slot);
    total.scale_row(slot, denominator.reciprocal());
    if (Scores::first_column() == 0) p.lse[Scores::row(slot)] = denominator.lse();
  }
  total.map([&](float value, int row, int column) { return p.out[row * 32 + column] = value; });"""


def logits():
    """Rows whose maximum rises, falls or stays, one that is hidden at first, and one that is hidden."""
    x = np.random.default_rng(0).standard_normal((16, TILES, 32), np.float32)
    x += (
        np.linspace(-20, 20, 16, dtype=np.float32)[:, None, None]
        * np.arange(TILES, dtype=np.float32)[:, None]
    )
    x[3, :2] = x[4] = -np.inf
    return x


def whole_rows(x):
    lse = np.logaddexp.reduce(x.reshape(16, -1).astype(float), axis=1)
    return np.exp(x - np.where(lse == -np.inf, 0, lse)[:, None, None]), lse


@pytest.mark.parametrize("natural", [True, False])
def test_tile_by_tile(target, natural):
    x = logits()
    weights, expected = whole_rows(x)
    options = {"threads": arch_of(target).wave_size, "includes": ["tile/softmax.h"]}
    for speculates in (1, 0):
        out, lse = np.ones((16, 32), np.float32), np.zeros(16, np.float32)
        run(
            target,
            ONLINE,
            **options,
            constants={"kNatural": natural},
            x=x,
            out=out,
            lse=lse,
            speculates=speculates,
        )
        np.testing.assert_allclose(lse, expected, atol=5e-5)
    np.testing.assert_allclose(out, weights.sum(axis=1), rtol=1e-4)


def test_parts_of_a_row_join(target):
    body = """
      PartialRow<1> row = {{}, {-infinity(), 0.f}};
      for (int i = 0; i < 160; ++i) row.add({{float(i)}, {p.x[t % 16 * 160 + i], 1.f}});
      if (t < 16) p.out[t] = row.values[0] * row.denominator.reciprocal();"""
    x, out = logits(), np.ones(16, np.float32)
    run(target, body, includes=["tile/softmax.h"], x=x, out=out)
    np.testing.assert_allclose(out, whole_rows(x)[0].reshape(16, -1) @ np.arange(160), rtol=1e-4)
