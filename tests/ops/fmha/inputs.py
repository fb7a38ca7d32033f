"""Inputs for attention's tests."""

import numpy as np

from dispatcher import FmhaKernelConfig, setup_dispatcher
from dispatcher.ops.fmha.op import FmhaOp

CHARACTERS = ("sample", "flat", "peaked", "repeated", "rising", "falling", "small", "outliers")


def on_cpu(**fields):
    """A dispatcher for `reference`, `verify` and argument errors."""
    return setup_dispatcher(FmhaKernelConfig(**fields), "emu:gfx942")


def sample(config, seed=0, **sizes):
    return FmhaOp().sample_inputs(config, np.random.default_rng(seed), **sizes)


def key_axis(config, inputs, name):
    if name == "v" and config.vlayout == "c":
        return 3
    if inputs[name].ndim == 3:
        return 0
    return 1 if "block_table" in inputs or config.layout == "bshd" else 2


def with_character(config, inputs, character, seed=0):
    """The same call with other values in q, k and v, each kind hard on another part of the arithmetic."""
    if character == "sample":
        return inputs
    rng = np.random.default_rng(seed)
    q, k, v = (rng.standard_normal(inputs[name].shape, np.float32) for name in "qkv")
    position = np.indices(k.shape, sparse=True)[key_axis(config, inputs, "k")]
    if character == "flat":
        q, v = q * 0.01, v + 3
    elif character == "peaked":
        q, k = q * 6, k * 6
    elif character == "repeated":
        # All but the first key are one token, so every rounding of P goes the same way.
        for name, tensor in (("k", k), ("v", v)):
            tokens = np.moveaxis(tensor, key_axis(config, inputs, name), 0)
            tokens[1:] = tokens[-1:]
        q = q * 3
    elif character in ("rising", "falling"):
        # In either order of the keys, one of these makes the running maximum grow in every tile.
        slope = (0.1 if character == "rising" else -0.1) / np.sqrt(config.hdim_q)
        q, k = 1 + q * 0.1, k * 0.1 + position * slope
    elif character == "small":
        # Subnormal in fp16.
        q, k, v = q * 500, k * 5e-5, v * 5e-5
    elif character == "outliers":
        q[..., 0], k[..., 0], v[..., 0] = q[..., 0] * 20, k[..., 0] + 30, v[..., 0] * 5000
    values = zip("qkv", (q, k, v), strict=True)
    # The NaN beyond each sequence's length stays.
    return inputs | {n: np.where(np.isnan(inputs[n]), np.nan, x).astype(config.dtype) for n, x in values}


def counting_values(config, seqlen_q, seqlen_k):
    """With q = 0 and V = 1, 2, 3, ..., each output is the mean of the visible keys' numbers."""
    q = np.zeros((1, 1, seqlen_q, config.hdim_q), config.dtype)
    k = np.ones((1, 1, seqlen_k, config.hdim_q), config.dtype)
    v = np.tile(np.arange(1, seqlen_k + 1)[:, None], (1, 1, 1, config.hdim_v)).astype(config.dtype)
    return {"q": q, "k": k, "v": v}


def same_bits(got, expected):
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)
