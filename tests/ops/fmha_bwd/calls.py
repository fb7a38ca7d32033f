"""Backward calls that the tests share, so that they share kernels too, which take long to compile."""

import numpy as np

from dispatcher import FmhaBackwardConfig, setup_dispatcher
from dispatcher.ops.fmha_bwd.samples import forward_results


def bent(score, b, h, i, j):
    return score - 0.02 * score * abs(score) + (b + 2 * h + 3 * i + j) % 3


def striped(b, h, i, j):
    return (b + h + i + 2 * j) % 5 != 0


PLAIN = {"data_type": "bf16", "hdim_q": 64}
BIASED = {"hdim_q": 32, "bias_grad": True}
EVERYTHING = {
    **{"hdim_q": 40, "hdim_v": 24, "mask": "bottom_right", "window_left": 100, "window_right": 3},
    **{"softcap": 8.0, "score_mod": bent, "mask_mod": striped, "dropout": True},
    **{"deterministic": True, "bias_grad": True, "sinks_grad": True},
}
HEADS = {"batch": 2, "nhead_q": 4, "nhead_k": 2}
ONE_HEAD = {"batch": 1, "nhead_q": 1}
PACKED = {"seqlens_q": [130, 0, 1, 64], "seqlens_k": [130, 5, 200, 0]}
OPERANDS = {"alibi_slopes": True, "dlse": True, "scale": 0.2}


def prepared(fields, sizes, target="emu", variant=None, seed=0):
    """A dispatcher and its sample inputs."""
    op = setup_dispatcher(FmhaBackwardConfig(**fields), target, variant)
    return op, op.op.sample_inputs(op.config, np.random.default_rng(seed), **sizes)


def changed(op, inputs, **others):
    """With other inputs, and the forward results that go with them."""
    inputs = inputs | others
    return inputs | forward_results(op.config, inputs)


def gaussian(op, inputs, seed=0, size=1.0):
    rng = np.random.default_rng(seed)
    drawn = {name: size * rng.standard_normal(inputs[name].shape) for name in ("q", "k", "v", "dout")}
    return changed(op, inputs, **{name: x.astype(op.config.dtype) for name, x in drawn.items()})
