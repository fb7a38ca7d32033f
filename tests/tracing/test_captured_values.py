"""A config keeps the values that its functions captured when it was made, in its kernel and its reference."""

import copy
import pickle
from functools import partial
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dispatcher import FmhaKernelConfig, ReduceConfig, fn, setup_dispatcher, validate
from tests.support import on_target, to_host

FACTOR = 1.0
X = np.ones((2, 4), np.float32)
ZEROS, EYE = np.zeros((1, 1, 64, 64), np.float16), np.eye(64, dtype=np.float16)[None, None]

COPIES = {
    "itself": lambda config: config,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "model_copy": lambda config: config.model_copy(deep=True),
    "update": lambda config: config.model_copy(update={"target": "emu"}),
    "deep update": lambda config: config.model_copy(update={"target": "emu"}, deep=True),
    "pickle": lambda config: pickle.loads(cloudpickle.dumps(config)),
    "model_validate": lambda config: type(config).model_validate(config),
}


def by_global(x):
    return x * FACTOR


class Scaler:
    def __call__(self, x):
        return x * self.factor


def made_in_a_loop(monkeypatch):
    """For the factors 2 and 3, a config for each way to capture it. All of them then change to 5."""
    scaler, settings, table, configs = Scaler(), SimpleNamespace(), {}, {}
    functions = [
        lambda x: x * factor,
        lambda x: x * settings.factor,
        lambda x: by_global(x),
        by_global,
        scaler,
        scaler.__call__,
        partial(lambda table, x: x * table["factor"], table),
        lambda x: x * fn.reduce(x, lambda a, b: fn.maximum(fn.maximum(a, b), factor), 0.0),
    ]
    for factor in (2.0, 3.0, 5.0):
        scaler.factor = settings.factor = table["factor"] = factor
        monkeypatch.setitem(globals(), "FACTOR", factor)
        configs[factor] = [ReduceConfig(data_type="fp32", function=function) for function in functions]
    del configs[5.0]
    return configs


def attention_in_a_loop():
    return [
        FmhaKernelConfig(
            hdim_q=64,
            score_mod=lambda s, b, h, i, j: s + j / width,  # noqa: B023
            mask_mod=lambda b, h, i, j: j < width,  # noqa: B023
        )
        for width in (4, 8)
    ]


WEIGHTS = np.exp(np.arange(4) / 4) / np.exp(np.arange(4) / 4).sum()
ATTENDED = np.tile(np.pad(WEIGHTS, (0, 60)), (1, 1, 64, 1))


@pytest.mark.parametrize("way", list(COPIES))
def test_the_reference_and_the_source_of_a_copy(way, monkeypatch):
    for factor, configs in made_in_a_loop(monkeypatch).items():
        for config in configs:
            original, copied = (setup_dispatcher(each, "emu") for each in (config, COPIES[way](config)))
            assert (copied.reference(X) == factor).all()
            assert copied.kernels("sm_80")[0].headers == original.kernels("sm_80")[0].headers
    fmha = setup_dispatcher(COPIES[way](attention_in_a_loop()[0]), "emu")
    assert_allclose(fmha.reference(ZEROS, ZEROS, EYE), ATTENDED)


def test_the_kernels_of_copies(target, monkeypatch):
    for factor, configs in made_in_a_loop(monkeypatch).items():
        reduce = setup_dispatcher(copy.deepcopy(configs[0]), target)
        assert (to_host(reduce.run(on_target(X, target)).output) == factor).all()
    fmha = setup_dispatcher(attention_in_a_loop()[0].model_copy(update={"lse": True}), target)
    out = fmha.run(*(on_target(tensor, target) for tensor in (ZEROS, ZEROS, EYE))).output
    assert_allclose(to_host(out), ATTENDED, rtol=2e-3)


def test_validate_runs_the_function_as_it_was():
    # With the loop's last value no element has a bound, which fails a validation.
    configs = [
        ReduceConfig(data_type="fp32", function=lambda x: x * scale * scale / scale / scale)  # noqa: B023
        for scale in (2.0, 1e30)
    ]
    cases = [{"config": config, "sweep": {"data_type": ["fp32"]}} for config in configs]
    report = validate(cases, ["emu:gfx942"], workers=1)
    assert [case.outcomes[0].status == "passed" for case in report.cases] == [True, False]


def test_configs_of_one_function_differ_by_what_it_captured(monkeypatch):
    twos, threes = made_in_a_loop(monkeypatch).values()
    assert len({*twos, *threes, *map(copy.copy, twos)}) == 2 * len(twos)
    narrow, wide = attention_in_a_loop()
    assert narrow == copy.deepcopy(narrow) != wide.model_copy(update={"mask_mod": narrow.mask_mod})


def test_a_function_that_is_given_again_is_traced_again(monkeypatch):
    config = made_in_a_loop(monkeypatch)[2.0][0]
    again = config.model_copy(update={"function": config.function})
    assert [setup_dispatcher(each, "emu").reference(X)[0, 0] for each in (config, again)] == [2, 5]
