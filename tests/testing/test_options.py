"""A backend that ignores any one option fails the conformance suite, and the quick suite too."""

import itertools
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from dispatcher import InputError, MismatchError, setup_dispatcher
from dispatcher.core.call.samples import sample_inputs
from dispatcher.core.config.loading import load_config
from dispatcher.core.plugins.registry import registry
from dispatcher.testing import BackendConformance
from dispatcher.testing.forms import RIGHT, awkward_view, try_option
from dispatcher.testing.trials import backgrounds, options_of, trials
from dispatcher.validation.suite import Suite
from tests.testing.careless import HARMLESS, OPS, CarelessBackend, Job, Neglect, neglects

NEGLECTS = {str(neglect): neglect for neglect in neglects()}
HARMFUL = [name for name in NEGLECTS if name not in HARMLESS]
BACKEND = CarelessBackend()
CAREFUL = BACKEND.add()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry().backends, BACKEND.name, BACKEND)


def backgrounds_on(device, op):
    configs = [config for config in BackendConformance.configs if config["op"] == op]
    return backgrounds(registry().op(op), configs, device)


@cache
def plainest(op):
    return backgrounds_on(CAREFUL, op)[:1]


@cache
def jobs(op):
    return [
        (option, Job(dict(trial.call.config), {name: _strided(x) for name, x in trial.inputs.items()}))
        for option in options_of(registry().op(op))
        for trial in trials(option, plainest(op), CAREFUL)
    ]


def _strided(value):
    return awkward_view(value) if hasattr(value, "ndim") else value


def concerned(neglect):
    """The options whose calls have what it neglects. The others would pass, and take most of the time."""
    return [option for option, job in jobs(neglect.op) if neglect.concerns(job)]


def test_no_built_in_op_is_left_out():
    assert {name for name, op in registry().ops.items() if "dispatcher.ops." in repr(type(op))} == set(OPS)


def cases(names):
    """The gradients' reference is slow, and most of their options are the forward pass's."""
    return [pytest.param(name, marks=[pytest.mark.sweep] * name.startswith("fmha_bwd")) for name in names]


@pytest.mark.parametrize("op", cases(OPS))
def test_every_option_is_a_valid_call_that_a_careful_backend_gets_right(op):
    for option in options_of(registry().op(op)):
        verdicts = {}
        try_option(option, plainest(op), CAREFUL, verdicts)
        assert set(verdicts.values()) == {RIGHT}, option.name


@pytest.mark.parametrize("name", OPS)
def test_every_option_is_a_small_call_at_every_typical_size(name):
    op, config = registry().op(name), plainest(name)[0].config
    for option, sizes in itertools.product(options_of(op), op.typical_sizes):
        with suppress(InputError):
            changed = load_config(config | option.config)
            work = op.sample_work(changed, np.random.default_rng(0), **sizes | option.sizes)
            assert work.bytes < 2**22, (option.name, sizes)


@pytest.mark.one_in(5)
@pytest.mark.parametrize("name", cases(HARMFUL))
def test_a_backend_that_ignores_one_option_fails(name):
    neglect = NEGLECTS[name]
    device = BACKEND.add(neglect)
    with pytest.raises(MismatchError):
        for option in concerned(neglect):
            try_option(option, plainest(neglect.op), device, {})


@pytest.mark.parametrize("op", ["reduce", "reduce_bwd"])
@pytest.mark.parametrize(("norm", "eps"), [("rmsnorm", 1e-5), ("rmsnorm", 2.0**-23), ("layernorm", 1e-6)])
def test_a_backend_with_another_default_eps_fails(op, norm, eps):
    device = BACKEND.add(Neglect(op, "", lambda job: True, lambda job: job.inputs.setdefault("eps", eps)))
    (option,) = (each for each in registry().op(op).options() if each.name == f"default eps of {norm}")
    with pytest.raises(MismatchError):
        try_option(option, plainest(op), device, {})


@pytest.mark.parametrize("name", sorted(NEGLECTS.keys() & HARMLESS))
def test_an_option_that_may_be_ignored_is_still_tried(name):
    assert concerned(NEGLECTS[name])


NARROW = {
    "one config": lambda call: {"bf16", 128, "causal", "bshd"} <= set(dict(call.config).values()),
    "whole tiles": lambda call: call.problem.seqlen_q % 64 == 0,
    "paged decoding": lambda call: "block_table" in call.arguments and call.problem.seqlen_q == 1,
}


@pytest.mark.sweep
@pytest.mark.parametrize("serves", NARROW)
def test_refusing_most_calls_does_not_hide_an_ignored_option(serves):
    neglect = NEGLECTS["fmha-softcap"]
    device = BACKEND.add(neglect, refusal=lambda op, call: None if NARROW[serves](call) else "too narrow")
    (option,) = concerned(neglect)
    with pytest.raises(MismatchError):
        try_option(option, backgrounds_on(device, "fmha"), device, {})


def test_the_blame_goes_to_the_ignored_option():
    device, failed = BACKEND.add(NEGLECTS["rope-style=half as interleaved"]), set()
    found = backgrounds_on(device, "rope")
    for option in options_of(registry().op("rope")):
        try:
            try_option(option, found, device, {})
        except MismatchError:
            failed.add(option.name)
    assert failed == {"typical calls", "style=half", "rotary_dim with half"}


# A suite file holds no function and no view, and only the sample inputs' own forms of an operand.
BEYOND_A_FILE = (
    *("reduce_bwd-function", "reduce_bwd-data_type"),  # Three kernels each: left to the thorough suite.
    "dequantize-weight_format",  # So too: GEMV's cases have the same decoders.
    "_mod",
    "a function",
    "strides of",
    "bf16 as fp16",
    "rows of alibi",
    "rows of input",
    "problem",
)


@cache
def quick_calls():
    return [(case.config, sample_inputs(case.config, case.sizes, case.seed)) for case in Suite("quick")]


@pytest.mark.parametrize(
    "name", cases(name for name in NEGLECTS if not any(x in name for x in BEYOND_A_FILE))
)
def test_the_quick_suite_covers_each_option(name):
    neglect = NEGLECTS[name]
    calls = [
        (config, inputs)
        for config, inputs in quick_calls()
        if config.op == neglect.op and neglect.concerns(Job(dict(config), inputs))
    ]
    assert calls
    if name not in HARMLESS:
        target = BACKEND.add(neglect).target
        with pytest.raises(MismatchError):
            for config, inputs in calls:
                setup_dispatcher(config, target).run(check="full", **inputs)
