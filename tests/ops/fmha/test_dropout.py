"""Dropout: the mask that a seed stands for, and that every kernel draws that one."""

import hashlib

import numpy as np
import pytest

from dispatcher import InputError
from dispatcher.ops.common.attention.dropout import kept
from tests.ops.fmha.inputs import CHARACTERS, on_cpu, same_bits, sample, with_character
from tests.support import on_target, to_host

DROPOUT = {"dropout": True, "mask": "bottom_right"}


def mask(p, seed, b=0, h=0, size=1024):
    return kept({"dropout_p": p, "dropout_seed": seed}, b, h, np.arange(size)[:, None], np.arange(size))


def as_the_manual_has_it(p, seed, b, h, i, j):
    def split_mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert split_mix(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output.
    salt, counter = divmod(split_mix(split_mix(seed) + (b << 32) + h), 2**32)
    x = (counter + 0xC13FA9A9 * i + 0x91E10DA5 * j) % 2**32
    x = (x ^ x >> 16 ^ salt + i) * 0x21F0AAAD % 2**32
    return (x ^ x >> 15) * 0x735A2D97 % 2**32 >= int(float(np.float32(p)) * 2**32)


def test_the_mask_of_a_seed_never_changes():
    """Users repeat their runs by it. Never rewrite these values."""
    assert "".join(map(str, mask(0.5, 1234, 1, 2, 32)[3].astype(int))) == "10001110111110101010010011000110"
    masks = [mask(p, seed, 3, 70, 256) for p in (0.1, 0.9) for seed in (0, -1, 2**63 + 5)]
    assert hashlib.sha256(np.packbits(masks)).hexdigest()[:16] == "0297b6b8846c6ece"


@pytest.mark.parametrize("seed", [0, 7, -(2**63), 2**64 - 1])
def test_the_manual_defines_the_mask(seed):
    places = np.random.default_rng(0).integers(0, 2**29, (200, 4))
    found = kept({"dropout_p": 0.3, "dropout_seed": seed}, *places.T)
    assert found.tolist() == [as_the_manual_has_it(0.3, seed, *place) for place in places.tolist()]


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_the_mask_is_as_independent_draws_are(p):
    def standard(*place):
        return ((mask(p, *place) - (1 - p)) / np.sqrt(p * (1 - p))).astype(np.float32)

    own = standard(0)
    size, diagonal = len(own), np.eye(len(own), dtype=bool)
    # All are in standard deviations. Chance takes the largest of a million to about 5.
    for other in (1, standard(1), standard(2**32), standard(0, 1), standard(0, 0, 1), own.T * ~diagonal):
        assert abs((own * other).mean()) * size < 4
    for pairs in (own @ own.T, own.T @ own):
        assert np.abs(pairs[~diagonal]).max() / np.sqrt(size) < 6.5
    assert np.abs(np.fft.rfft2(own)).max() / size < 4.5
    assert abs((own[1:, 1:] * own[:-1, 1:] * own[1:, :-1] * own[:-1, :-1]).mean()) * size < 4


@pytest.mark.parametrize(("queries", "num_splits"), [(150, None), (2, 2)])
def test_a_kernel_draws_that_mask(engine, queries, num_splits):
    """With equal weights, and rows of the identity for V, the output is the mask."""
    fmha, keys = engine.setup(**DROPOUT), 192
    q, k = np.zeros((2, 6, queries, 64), np.float16), np.zeros((2, 2, keys, 64), np.float16)
    given = {"dropout_p": 0.25, "dropout_seed": -5}
    values = [(k + part).astype(np.float16) for part in np.split(np.eye(keys), 3, axis=1)]
    calls = [{"q": q, "k": k, "v": v, "num_splits": num_splits} | given for v in values]
    weights = np.concatenate([out for out, _ in engine.run_each(fmha, calls)], axis=3)
    b, h, i, j = np.indices(weights.shape, sparse=True)
    seen = i + keys - queries + 1
    np.testing.assert_allclose(weights, kept(given, b, h, i, j) * (j < seen) / seen / 0.75, rtol=1e-3)


@pytest.mark.parametrize("sizes", [{"packed": True, "sinks": True}, {"dropout_p": 0.97}], ids=str)
def test_no_kind_of_input_is_rejected(engine, sizes):
    fmha = engine.setup(**DROPOUT)
    inputs = sample(fmha.config, nhead_q=2, nhead_k=1, **sizes)
    engine.run_each(fmha, [with_character(fmha.config, inputs, character) for character in CHARACTERS])


def test_the_ends_of_the_range_and_the_lse(engine):
    fmha = engine.setup(**DROPOUT)
    inputs = sample(fmha.config)
    none, every = engine.run_each(fmha, [inputs | {"dropout_p": p} for p in (0, 1.0)])
    plain = on_cpu(hdim_q=64, mask="bottom_right", lse=True)
    assert plain.verify(none, *(inputs[name] for name in "qkv"), check="full").passed
    assert not every[0].any()
    assert same_bits(every[1], none[1])


def test_a_dropped_key_takes_no_part_even_if_it_holds_nan(engine):
    fmha = engine.setup(**DROPOUT)
    inputs = sample(fmha.config, batch=1, seqlen_q=70, seqlen_k=80)
    inputs["v"][:, :, 5] = np.nan
    out, _ = engine.run(fmha, inputs)
    assert (np.isnan(out[0, ..., 0]) == kept(inputs, 0, np.arange(4)[:, None], np.arange(70), 5)).all()


def test_the_seed_is_read_at_run_time(engine):
    fmha = engine.setup(**DROPOUT)
    inputs = engine.place(sample(fmha.config, batch=1))
    outs = []
    for seed in (-2, 2**40):
        outs.append(engine.run(fmha, inputs | {"dropout_seed": seed}))
        for same in (seed % 2**64, on_target(np.array(seed), engine.target)):
            assert same_bits(to_host(fmha(**inputs | {"dropout_seed": same})), outs[-1])
    assert not same_bits(*outs)


@pytest.mark.parametrize(
    ("dropout", "operands", "message"),
    [
        (False, {"dropout_p": 0.1}, "dropout_p came, and the config has no dropout"),
        (False, {"dropout_seed": 1}, "dropout_seed came"),
        (True, {"dropout_p": 0.1}, "dropout_seed is missing"),
        (True, {"dropout_seed": 1}, "dropout_p is missing"),
        (True, {"dropout_p": 10, "dropout_seed": 1}, "dropout_p is int 10.*from 0 to 1"),
        (True, {"dropout_p": np.nan, "dropout_seed": 1}, "dropout_p is float nan"),
        (True, {"dropout_p": 0.1, "dropout_seed": 1.5}, "dropout_seed is float 1.5; expected an integer"),
        (True, {"dropout_p": 0.1, "dropout_seed": 2**64}, "dropout_seed is .*expected an integer"),
    ],
)
def test_wrong_operands(dropout, operands, message):
    with pytest.raises(InputError, match=message):
        on_cpu(hdim_q=8, dropout=dropout).reference(*np.ones((3, 1, 1, 4, 8), np.float16), **operands)
