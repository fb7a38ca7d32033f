"""A variant that mishandles one form of its arguments fails the conformance suite in that form."""

from dataclasses import replace

import pytest

from dispatcher import MismatchError
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import PlanBuilder, TensorSpec, Variant
from dispatcher.testing.forms import FAILED, OUT, RIGHT, SCALARS, STRIDED, try_option
from dispatcher.testing.trials import backgrounds, options_of


class Careless(Variant):
    """Outranks the op's own variant, and has `plan(variant, call, arch)` make its plans."""

    name, takes_scalars = "careless", True

    def __init__(self, op, plan):
        self.op, self._plan, self._variants = op, plan, registry().variants(op)

    def refusal(self, call, arch):
        return None

    def rank(self, call, arch):
        return 1e9

    def plan(self, call, arch):
        return self._plan(next(x for x in self._variants if x.refusal(call, arch) is None), call, arch)


def _unit_stride(spec):
    return replace(spec, strides=(*spec.strides[:-1], 1))


def ignores_strides(variant, call, arch):
    arguments = {**call.arguments, "q": _unit_stride(call.arguments["q"])}
    return variant.plan(replace(call, arguments=arguments), arch)


def ignores_strides_of_out(variant, call, arch):
    outputs = {name: _unit_stride(spec) for name, spec in call.outputs.items()}
    return variant.plan(replace(call, outputs=outputs), arch)


def clears_gaps_of_out(variant, call, arch):
    builder = PlanBuilder()
    builder.fill(_unit_stride(call.outputs["q_out"]), 0)
    builder.include(variant.plan(call, arch))
    return builder.build()


def clears_its_input(variant, call, arch):
    builder = PlanBuilder()
    builder.include(variant.plan(call, arch))
    builder.fill(call.arguments["q"], 0)
    return builder.build()


def ignores_inplace(variant, call, arch):
    builder = PlanBuilder()
    outputs = {name: builder.scratch(spec.shape, spec.dtype) for name, spec in call.outputs.items()}
    builder.include(variant.plan(replace(call, outputs=outputs), arch))
    return builder.build()


def ignores_a_scalar_tensor(variant, call, arch):
    lost = {"eps": 1e-6} if isinstance(call.arguments.get("eps"), TensorSpec) else {}
    return variant.plan(replace(call, arguments={**call.arguments, **lost}), arch)


@pytest.fixture
def failing_form(monkeypatch):
    def run(target, config, name, plan):
        op, device, verdicts = registry().op(config["op"]), get_device(target), {}
        monkeypatch.setitem(registry()._variants, "careless", Careless(op.name, plan))
        (option,) = (each for each in options_of(op) if each.name == name)
        with pytest.raises((MismatchError, AssertionError)):
            try_option(option, backgrounds(op, [config], device), device, verdicts)
        ((form, verdict),) = (each for each in verdicts.items() if each[1] != RIGHT)
        assert verdict == FAILED
        return form

    return run


@pytest.mark.parametrize("target", ["emu:gfx942", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("option", "plan", "form"),
    [
        ("k", ignores_strides, STRIDED),
        ("k", ignores_strides_of_out, OUT),
        ("k", clears_gaps_of_out, OUT),
        ("k", clears_its_input, "dense"),
        ("inplace", ignores_inplace, "dense"),
    ],
)
def test_a_mishandled_form_fails(failing_form, target, option, plan, form):
    assert failing_form(target, {"op": "rope", "data_type": "bf16", "hdim": 64}, option, plan) == form


def test_an_ignored_scalar_on_the_device_fails(failing_form, gpu_target):
    """On the host, the library turns it into a number before any backend sees it."""
    config = {"op": "reduce", "function": "rmsnorm"}
    assert failing_form(gpu_target, config, "eps of rmsnorm", ignores_a_scalar_tensor) == SCALARS
