"""No false alarm on inputs whose rounding errors do not average out, or that lie at the ends of the range."""

import numpy as np
import pytest

from tests.ops.fmha_bwd.calls import ONE_HEAD, PLAIN, changed, gaussian, prepared


def repeated(x, period):
    return x[:, :, np.arange(x.shape[2]) % period]


def in_two_runs(x):
    return x[:, :, np.arange(x.shape[2]) * 2 // x.shape[2]]


HARD = {
    "flat scores": lambda q, k, v, dout: {"q": 0 * q, "dout": dout + 1},
    "nearly flat scores": lambda q, k, v, dout: {"q": q / 300, "k": k + 4, "dout": dout + 1},
    "sharp scores": lambda q, k, v, dout: {"q": 12 * q},
    "a gradient of ones": lambda q, k, v, dout: {"dout": 0 * dout + 1},
    "a gradient in one row": lambda q, k, v, dout: {
        "dout": dout * (np.arange(dout.shape[2]) == 200)[:, None]
    },
    "a tiny gradient": lambda q, k, v, dout: {"dout": dout / 256},
    "a large gradient": lambda q, k, v, dout: {"dout": dout * 256},
    "large means": lambda q, k, v, dout: {"q": q + 1, "k": k + 3, "v": v + 3, "dout": dout + 1},
    "three tokens in turn": lambda **given: {name: repeated(x, 3) for name, x in given.items()},
    "two runs of one token": lambda **given: {name: in_two_runs(x) for name, x in given.items()},
    "two values": lambda q, k, v, dout: {
        "q": q / 1000,
        "k": k + 8,
        "v": in_two_runs(v),
        "dout": repeated(dout, 1),
    },
    "small integers": lambda **given: {name: np.rint(x / 2) for name, x in given.items()},
}
FP16 = pytest.param({"hdim_q": 64}, marks=pytest.mark.sweep, id="fp16")
FP32 = pytest.param({"hdim_q": 64, "data_type": "fp32"}, marks=pytest.mark.sweep, id="fp32")


@pytest.mark.one_in(5)
@pytest.mark.parametrize("fields", [pytest.param(PLAIN, id="bf16"), FP16, FP32])
@pytest.mark.parametrize("name", HARD)
def test_a_right_kernel_passes(name, fields, target):
    mask = ("no", "causal")[len(name) % 2]
    op, inputs = prepared(fields | {"mask": mask}, ONE_HEAD | {"seqlen_q": 600}, target)
    inputs = gaussian(op, inputs)
    hard = HARD[name](**{each: inputs[each].astype(np.float32) for each in ("q", "k", "v", "dout")})
    inputs = changed(op, inputs, **{each: x.astype(op.config.dtype) for each, x in hard.items()})
    assert op.run(check="full", **inputs).check.passed
