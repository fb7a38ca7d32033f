"""Attention in NumPy as a tiled kernel rounds it, honestly or not, and inputs that are hard to judge."""

import numpy as np

from tests.check.degenerate import degenerate
from tests.ops.fmha import inputs as usual

REPEATS = ("phrase", "near repeats", "equal queries", "equal columns", "no scores", "wave", "sink", "own")
CHARACTERS = (*usual.CHARACTERS, "normal", *REPEATS, "degenerate")


def normal(seed, dtype, heads, queries, keys, hdim=128):
    rng, lengths = np.random.default_rng(seed), {"q": queries, "k": keys, "v": keys}
    return {n: rng.standard_normal((1, heads, s, hdim), np.float32).astype(dtype) for n, s in lengths.items()}


def tiled(q, k, v, tile=128, sums=np.float32, skipped=None, causal=False):
    """`sums` is the type of the output between tiles. The tile numbered `skipped` is left out."""
    dtype, scale = q.dtype, np.float32(q.shape[-1] ** -0.5)
    q, top, total, out = q.astype(np.float32), np.float32(-np.inf), 0, 0
    for number, start in enumerate(range(0, k.shape[2], tile)):
        if number == skipped:
            continue
        keys, values = (x[:, :, start : start + tile].astype(np.float32) for x in (k, v))
        scores = q @ keys.mT * scale
        if causal:
            scores[..., start + np.arange(keys.shape[2]) > np.arange(q.shape[2])[:, None]] = -np.inf
        raised = np.maximum(top, scores.max(axis=3, keepdims=True))
        p, factor, top = np.exp(scores - raised), np.exp(top - raised), raised
        total = total * factor + p.sum(axis=3, keepdims=True)
        rounded = p.astype(dtype).astype(np.float32)
        out = (out * factor + rounded @ values).astype(sums).astype(np.float32)
    return (out / total).astype(dtype)


def with_a_key_of_zeros(inputs):
    """What a kernel sees that pads its last tile, and masks one key too few."""
    return inputs | {name: np.pad(inputs[name], ((0, 0), (0, 0), (0, 1), (0, 0))) for name in "kv"}


def with_character(config, inputs, character, seed=0):
    """Each further kind makes rounding errors repeat, where a model might take them for random."""
    if character in usual.CHARACTERS:
        return usual.with_character(config, inputs, character, seed)
    rng = np.random.default_rng(seed)
    q, k, v = (rng.standard_normal(inputs[name].shape, np.float32) for name in "qkv")
    keys, values = (np.moveaxis(x, usual.key_axis(config, inputs, n), 0) for n, x in (("k", k), ("v", v)))
    if character in ("phrase", "near repeats"):
        tokens = np.arange(len(keys)) % rng.choice([2, 5, 16, 100])
        blur = 0 if character == "phrase" else 10 ** rng.uniform(-4, -1.5)
        for tensor in (keys, values):
            tensor[...] = tensor[tokens] + blur * tensor
    elif character == "equal queries":
        q[...] = q.reshape(-1, q.shape[-1])[:1]
    elif character == "equal columns":
        v[...] = v[:, :, :1] if config.vlayout == "c" else v[..., :1]
    elif character == "no scores":  # What is left, such as ALiBi, is the same along each diagonal.
        q *= rng.choice([0, 1e-3])
    elif character == "wave":  # Partial sums are large, and the whole is not.
        phases = np.arange(len(values)) / len(values) * 2 * np.pi * rng.integers(1, 9)
        values += 30 * np.sin(phases).reshape(-1, *[1] * (v.ndim - 1))
    elif character == "sink":  # Every row has the same gap between the first key and the nearly flat rest.
        q *= 10 ** rng.uniform(-3, -1)
        q[..., 0], k[..., 0] = 1, 0
        keys[0, ..., 0] = rng.uniform(0, 12) * config.hdim_q**0.5
    elif character == "own":  # Values follow the scores.
        keys[...] = keys[..., :1] + keys * rng.choice([0, 1])
        q *= 10 ** rng.uniform(-3, 0)
        v = np.resize(k, v.shape)
    elif character == "degenerate":
        q, k, v = (degenerate(rng, x.shape, config.dtype) for x in (q, k, v))
    made = zip("qkv", (q, k, v), strict=True)
    return inputs | {n: np.where(np.isnan(inputs[n]), np.nan, x).astype(config.dtype) for n, x in made}
