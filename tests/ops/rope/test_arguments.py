"""Bad configs and arguments are refused with a message that names the fault."""

import numpy as np
import pytest
from pydantic import ValidationError

from dispatcher import InputError, RopeConfig, setup_dispatcher

Q = np.ones((2, 5, 3, 16), np.float16)
TABLE = np.ones((8, 8), np.float32)
TABLES = {"cos": TABLE, "sin": TABLE}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hdim": 64, "rotary_dim": 31}, "rotary_dim is 31, which is odd"),
        ({"hdim": 63}, "hdim is 63, which is odd"),
        ({"hdim": 64, "rotary_dim": 66}, "at most hdim, 64"),
        ({"rotary_dim": 0}, "rotary_dim"),
        ({"base": 0}, "base"),
        ({"base": float("inf")}, "base"),
        ({"base": True}, "base"),
        ({"style": "neox"}, "interleaved.*half"),
        ({"theta": 1e4}, "theta"),
    ],
)
def test_bad_config(fields, message):
    with pytest.raises(ValidationError, match=message):
        RopeConfig(**fields)


def test_config_takes_numpy_numbers():
    assert RopeConfig(hdim=np.int64(64), base=np.float32(5e5)) == RopeConfig(hdim=64, base=500000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": Q.astype(np.float32)}, "q has dtype float32; expected float16"),
        ({"q": Q[0]}, r"q has shape \(5, 3, 16\); expected \[batch, tokens, heads, 16\]"),
        ({"k": Q[..., :8]}, r"k has shape \(2, 5, 3, 8\)"),
        ({"k": Q[:, :4]}, "k has shape .* its 5 tokens"),
        ({"positions": np.arange(4)}, r"positions has shape \(4,\); expected \[5\] or \[2, 5\]"),
        ({"positions": np.arange(5.0)}, "positions has dtype float64; expected int32 or int64"),
        ({"positions": 3}, "positions is int 3; expected a tensor"),
        ({"positions": np.arange(5) * 2**30}, r"positions\[2\] is 2147483648"),
        ({"inv_freq": np.ones(16, np.float32)}, r"inv_freq has shape \(16,\); expected \[8\]"),
        ({"inv_freq": np.ones(8, np.float16)}, "inv_freq has dtype float16"),
        ({"inv_freq": np.full(8, np.nan)}, r"inv_freq\[0\] is nan"),
        ({"inv_freq": np.ones(8), **TABLES}, "one source of angles"),
        ({"cos": TABLE}, "cos came without sin"),
        ({"sin": TABLE}, "sin came without cos"),
        ({"cos": TABLE, "sin": TABLE[:7]}, r"sin has shape \(7, 8\); expected \[8, 8\]"),
        ({"cos": TABLE[:, :4], "sin": TABLE}, r"cos has shape \(8, 4\); expected \[positions, 8\]"),
        ({"cos": TABLE[:4], "sin": TABLE[:4]}, "4 rows; expected at least 5"),
        ({"cos": TABLE[:0], "sin": TABLE[:0], "positions": np.arange(5)}, "0 rows; expected at least 1"),
        ({"positions": np.arange(4, 9), **TABLES}, r"positions\[4\] is 8; expected 0 to 7"),
        ({"positions": np.arange(-1, 4), **TABLES}, r"positions\[0\] is -1; expected 0 to 7"),
        ({"inplace": "no"}, "inplace is 'no'; expected True or False"),
    ],
)
def test_bad_arguments(arguments, message):
    rope = setup_dispatcher(RopeConfig(hdim=16), target="emu:gfx942")
    with pytest.raises(InputError, match=message):
        rope.run(**{"q": Q} | arguments)


def test_in_place_refuses_memory_that_would_be_turned_twice():
    rope = setup_dispatcher(RopeConfig(hdim=16), target="emu:gfx942")
    q = Q.copy()
    repeated = np.lib.stride_tricks.as_strided(q, strides=(0, *q.strides[1:]))
    for tensors in ((q, q), (q, q[:, :, 1:]), (repeated,)):
        with pytest.raises(InputError):
            rope.run(*tensors, inplace=True)
    np.testing.assert_array_equal(q, Q)


@pytest.mark.parametrize("sizes", [{"seqlne": 3}, {"angles": "table"}, {"batch": -1}])
def test_bad_sample_sizes(sizes):
    rope = setup_dispatcher(RopeConfig(), target="emu:gfx942")
    with pytest.raises(InputError, match=next(iter(sizes))):
        rope.op.sample_inputs(rope.config, np.random.default_rng(0), **sizes)
