"""Attention in float32, at float32's accuracy."""

import numpy as np
import pytest

from dispatcher import MismatchError, setup_dispatcher
from tests.check.attention import CHARACTERS, normal, tiled, with_character
from tests.ops.fmha.engine import EMULATED, Engine
from tests.ops.fmha.features import combination
from tests.ops.fmha.inputs import on_cpu, sample
from tests.support import planted

FLOAT32 = {"data_type": "fp32", "mask": "bottom_right"}


@pytest.fixture
def portable(target):
    return Engine(target)


@pytest.mark.parametrize("queries", [150, 2])
def test_it_is_as_accurate_as_plain_float32(portable, queries):
    fmha, inputs = portable.setup(data_type="fp32"), normal(0, np.float32, 4, queries, 500, 64)
    q, k, v = (inputs[name].astype(np.float64) for name in "qkv")
    weights = np.exp(q @ k.mT / 8)
    exact = weights @ v / weights.sum(axis=3, keepdims=True)
    out, _ = portable.run(fmha, inputs)
    assert np.linalg.norm(out - exact) < 2 * np.linalg.norm(tiled(**inputs) - exact)


def test_no_kind_of_input_is_rejected(portable):
    fmha, plain = portable.setup(**FLOAT32), on_cpu(data_type="fp32", hdim_q=64)
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=70, seqlen_k=131)
    for character in CHARACTERS[:-1]:  # Degenerate inputs often leave the check inconclusive.
        changed = with_character(fmha.config, inputs, character)
        portable.run(fmha, changed)
        assert plain.verify(tiled(**changed), **changed, check="full").passed, character


def test_values_whose_terms_are_subnormal_or_not_finite(portable):
    fmha = portable.setup(**FLOAT32)
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=70, seqlen_k=80)
    q, k, v = (inputs[name] for name in "qkv")
    portable.run(fmha, {"q": q * 2.0**110, "k": k * 2.0**-115, "v": v * 2.0**-112})
    v[..., 50, 3] = np.inf
    out, _ = portable.run(fmha, inputs)
    assert (out[..., 40:, 3] == np.inf).all() and np.isfinite(out[..., :40, :]).all()


@pytest.mark.one_in(4)
@pytest.mark.parametrize("seed", range(4))
def test_combinations(portable, seed):
    fields, sizes = combination(seed, [24, 64] if portable.emulated else [24, 72, 128, 256])
    fmha = portable.setup(**fields | {"data_type": "fp32", "dropout": seed % 2 == 0})
    shapes = ({"seqlen_q": 140, "seqlen_k": 150}, {"seqlen_q": 2, "seqlen_k": 300, "num_splits": 3})
    portable.run_each(fmha, [sample(fmha.config, **shape, **sizes) for shape in shapes])


@pytest.mark.parametrize("keys", [171, 2048])
def test_the_check_rejects_tf32(keys):
    inputs = normal(0, np.float32, 1, 64, keys)
    rounded = {name: x.astype(np.float16).astype(np.float32) for name, x in inputs.items()}  # As many digits.
    assert not on_cpu(data_type="fp32").verify(tiled(**rounded), **inputs).passed


@pytest.mark.parametrize("engine", EMULATED[:1], ids=str)
def test_and_a_kernel_that_leaves_out_the_small_terms(engine):
    config = engine.setup(**FLOAT32).config
    faulty = planted(engine.portable, "arch/matrix_terms.h", "order = 2", "order = 1")
    with pytest.raises(MismatchError):
        setup_dispatcher(config, engine.target, faulty).run(**sample(config, batch=1))
