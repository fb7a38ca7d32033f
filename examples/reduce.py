"""Two kernels that no library ships, each written as a Python function of one row."""

import math
from typing import Any

import numpy as np

from dispatcher import ReduceConfig, fn, setup_dispatcher


def entropy(logits: Any, temperature: float = 1.0) -> Any:
    """Of the distribution that a row of logits stands for. The result is one value for each row."""
    shifted = (logits - fn.max(logits)) / temperature
    weights = fn.exp(shifted)
    total = fn.sum(weights)
    return fn.log(total) - fn.sum(weights * shifted) / total


def min_p(logits: Any, ratio: float) -> Any:
    """Hides the tokens that are less than `ratio` times as likely as the best one."""
    best = fn.reduce(logits, fn.maximum, identity=-math.inf)
    return fn.where(logits >= best + fn.log(ratio), logits, -math.inf)


logits = 3 * np.random.default_rng(0).standard_normal((4, 5000), np.float32)

spread = setup_dispatcher(ReduceConfig(data_type="fp32", function=entropy))
for temperature in (0.5, 1.0, 2.0):  # A scalar is an argument of the kernel, so this compiles once.
    result = spread.run(logits, temperature)
    print(f"entropy at temperature {temperature}: {result.output.round(2)}, check {result.check}")

kept = setup_dispatcher(ReduceConfig(data_type="fp32", function=min_p)).run(logits, ratio=0.05)
print(f"tokens that min-p keeps: {np.isfinite(kept.output).sum(-1)}, on {kept.target}")
