"""Turns Q and K at the far end of a long context, and shows what a float32 angle would have cost."""

import numpy as np

from dispatcher import RopeConfig, setup_dispatcher

rng = np.random.default_rng(0)
q = rng.standard_normal((1, 16, 8, 128)).astype(np.float16)  # [batch, tokens, heads, hdim]
k = rng.standard_normal((1, 16, 2, 128)).astype(np.float16)
positions = np.arange(1_000_000, 1_000_016)

rope = setup_dispatcher(RopeConfig(data_type="fp16", hdim=128))
result = rope.run(q, k, positions=positions)
print(f"ours, on {result.target}: off by {result.check.max_abs:.1e} at most, passed: {result.check.passed}")

# The usual recipe, with its angles in float32. `verify` judges an output from anywhere.
frequencies = (10000.0 ** (-np.arange(64) / 64)).astype(np.float32)
turn = np.exp(1j * (positions.astype(np.float32)[:, None, None] * frequencies))
usual = tuple(
    (x.astype(np.float32).view(np.complex64) * turn).view(np.float32).astype(np.float16) for x in (q, k)
)
check = rope.verify(usual, q, k, positions=positions)
print(f"float32 angles: off by {check.max_abs:.1e} at most, passed: {check.passed}")
