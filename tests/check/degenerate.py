"""Tensors whose rounding errors are anything but random."""

import numpy as np

from dispatcher.plugin import element_type


def _extreme(dtype):
    """A factor that leaves a little room at either end of the type's range."""
    return 2.0**10 if dtype == np.float16 else 2.0**40


# Each takes normal draws `x`, the generator, and the dtype.
KINDS = {
    "normal": lambda x, rng, _: x,
    "constant": lambda x, rng, _: np.full_like(x, rng.choice([0, 0.1, 1, x.flat[0]])),
    "nearly constant": lambda x, rng, _: x.flat[0] + x * 10 ** rng.uniform(-3, -1),
    "positive": lambda x, rng, _: np.abs(x),
    "sparse": lambda x, rng, _: x * (rng.random(x.shape) < rng.choice([0.002, 0.02, 0.2])),
    "ones and zeros": lambda x, rng, _: x > rng.choice([0, 2]),
    "signs": lambda x, rng, _: np.sign(x),
    "integers": lambda x, rng, _: np.rint(x * rng.choice([1, 3])),
    "counting": lambda x, rng, _: np.arange(x.size).reshape(x.shape) % rng.choice([3, 7, 251, 4099]) / 64,
    "ramp": lambda x, rng, _: np.linspace(rng.choice([-1, 0]), 1, x.size).reshape(x.shape),
    "rank one": lambda x, rng, _: x[..., :1] * x.reshape(-1, x.shape[-1])[0],
    "heavy tails": lambda x, rng, _: x**3,
    "huge": lambda x, rng, dtype: x * _extreme(dtype),
    "tiny": lambda x, rng, dtype: x / _extreme(dtype),
    "subnormal": lambda x, rng, dtype: x * element_type(dtype).smallest_normal * rng.choice([1, 8]),
}


def degenerate(rng, shape, dtype):
    x = rng.standard_normal(shape, np.float32)
    return KINDS[rng.choice(list(KINDS))](x, rng, dtype).astype(np.float32).astype(dtype)
