import pickle

import numpy as np
import pytest
from pydantic import ValidationError

from dispatcher import FmhaKernelConfig, FmhaProblem, InputError
from dispatcher.ops.common.attention.mods import mask_function, score_function
from tests.ops.fmha.features import relative_tanh


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hdim_q": 0}, "hdim_q"),
        ({"hdim_q": True}, "hdim_q"),
        ({"hdim_v": 257}, "hdim_v"),
        ({"data_type": "fp8"}, "data_type"),
        ({"vlayout": "x"}, "vlayout"),
        ({"layout": "sbhd"}, "layout"),
        ({"mask": "sliding"}, "mask"),
        ({"window_left": 4}, "mask is 'no'"),
        ({"window_right": 0}, "mask is 'no'"),
        ({"mask": "causal", "window_left": -1}, "window_left"),
        ({"softcap": 0}, "leave it out for no cap"),
        ({"softcap": float("nan")}, "softcap"),
        ({"dropout": 0.1}, "dropout"),
        ({"score_mod": "alibi"}, "score_mod"),
        ({"score_mod": lambda score: score}, "score_mod"),
        ({"score_mod": lambda score, b, h, i, j: score + np.ones(4)[h]}, "score_mod"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "mask_mod"),
    ],
)
def test_a_bad_field_is_named(fields, named):
    with pytest.raises(ValidationError, match=named):
        FmhaKernelConfig(**fields)


def test_a_config_with_a_mod_has_json_and_a_schema():
    config = FmhaKernelConfig(score_mod=relative_tanh)
    assert config.model_dump(mode="json")["score_mod"] == "<Python function relative_tanh>"
    assert config.model_dump()["score_mod"] is relative_tanh
    assert FmhaKernelConfig.model_json_schema()["properties"]["hdim_q"]["maximum"] == 256


def test_hdim_v_follows_hdim_q():
    assert FmhaKernelConfig(hdim_q=40) == FmhaKernelConfig(hdim_q=40, hdim_v=None)
    assert (FmhaKernelConfig(hdim_q=40).hdim_v, FmhaKernelConfig(hdim_q=40, hdim_v=8).hdim_v) == (40, 8)


def test_a_config_is_frozen_and_survives_a_round_trip():
    config = FmhaKernelConfig(hdim_q=40, score_mod=relative_tanh)
    with pytest.raises(ValidationError):
        config.hdim_q = 64
    assert pickle.loads(pickle.dumps(config)) == FmhaKernelConfig(**config.model_dump()) == config


def test_a_mod_is_traced_once_for_each_config():
    calls, shift = [], 1.0

    def shifted(score, b, h, i, j):
        calls.append(shift)
        return score + shift

    first = FmhaKernelConfig(score_mod=shifted)
    traced = len(calls)
    shift = 2.0
    assert score_function(first, {}) is score_function(first, {}) and len(calls) == traced
    assert score_function(FmhaKernelConfig(score_mod=shifted), {}).cpp("f") != score_function(first, {}).cpp(
        "f"
    )
    assert mask_function(first, {}) is None


def test_problem():
    problem = FmhaProblem(2, 6, 3, 10, 20, 16, 8)
    assert (problem.scale, problem.num_ops) == (0.25, 2 * 2 * 6 * 10 * 20 * 24)
    assert (problem.q_shape(), problem.k_shape()) == ((2, 6, 10, 16), (2, 3, 20, 16))
    assert (problem.v_shape(), problem.o_shape()) == ((2, 3, 20, 8), (2, 6, 10, 8))
    assert (problem.q_shape("bshd"), problem.v_shape("bshd", "c")) == ((2, 10, 6, 16), (2, 3, 8, 20))
    with pytest.raises(InputError, match="layout is 'c'"):
        problem.v_shape("c")
    for wrong in ({"batch": -1}, {"hdim_q": 0}, {"seqlen": 4}, {"seqlen_q": 1.5}):
        with pytest.raises(ValidationError):
            FmhaProblem(**wrong)
