"""What every backend must do, seen through the public API."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
import pytest

from dispatcher import Dispatcher, setup_dispatcher
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import get_device, parse_target
from dispatcher.errors import InputError
from dispatcher.plugin import Array, Backend, KernelDevice, Op, Option
from dispatcher.support.spelling import match
from dispatcher.testing import table
from dispatcher.testing.forms import RIGHT, awkward_view, try_option
from dispatcher.testing.trials import backgrounds, options_of

_backgrounds: dict[tuple[type, str, str], list[Option]] = {}


class BackendConformance:
    """Derive a `Test...` class, and give it a `target` fixture. A config that the backend refuses is skipped
    with the reason, but it must serve at least one."""

    configs: ClassVar[Sequence[Mapping[str, Any]]] = (
        {"op": "fmha", "data_type": "fp16", "hdim_q": 64},
        {
            "op": "fmha",
            "data_type": "bf16",
            "hdim_q": 64,
            "vlayout": "c",
            "mask": "bottom_right",
            "lse": True,
        },
        {"op": "fmha_bwd", "data_type": "fp16", "hdim_q": 64},
        {"op": "rope", "data_type": "bf16", "hdim": 64},
        {"op": "kv_append", "data_type": "bf16", "hdim": 64},
        {"op": "gemv", "data_type": "fp16", "weight_format": "q4_0"},
        {"op": "dequantize", "data_type": "fp16", "weight_format": "q4_0"},
        {"op": "reduce", "data_type": "fp32", "function": "softmax"},
        {"op": "reduce_bwd", "data_type": "fp32", "function": "softmax"},
    )
    """What is run on sample inputs, and what options are added to. A subclass may name others."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "config" in metafunc.fixturenames:
            names = ["-".join(map(str, config.values())) for config in self.configs]
            metafunc.parametrize("config", self.configs, ids=names)
        if "op_options" in metafunc.fixturenames:
            metafunc.config.pluginmanager.import_plugin(table.__name__)
            tests: dict[str, list[tuple[Op[Any, Any], Option]]] = {}
            for name, op in sorted(registry().ops.items()):
                for option in options_of(op):
                    test = f"{name}-{option.name}" if self._configs_of(op) else "the other ops"
                    tests.setdefault(test, []).append((op, option))
            metafunc.parametrize("op_options", tests.values(), ids=list(tests))

    @pytest.fixture
    def served(self, target: str, config: Mapping[str, Any]) -> Dispatcher:
        """The config's dispatcher. The test skips where the backend refuses the config."""
        dispatcher = setup_dispatcher(dict(config), target=target)
        if (explanation := dispatcher.explain()).variant is None:
            pytest.skip(str(explanation))
        return dispatcher

    def test_status_lists_the_device(self, target: str) -> None:
        device, status = get_device(target), _backend(target).status()
        assert status.problem is None
        assert device.target in [each.target for each in status.devices]

    def test_a_target_names_one_device(self, target: str) -> None:
        device, backend = get_device(target), _backend(target)
        name, _, spec = device.target.partition(":")
        assert name == backend.name
        assert backend.device(spec or None) is device
        assert device.name
        assert json.loads(json.dumps(dict(device.details), allow_nan=False)).keys() == device.details.keys()

    def test_an_unknown_device_is_an_input_error(self, target: str) -> None:
        with pytest.raises(InputError, match="nonesuch"):
            _backend(target).device("nonesuch")

    def test_serves_some_config(self, target: str) -> None:
        routes = [setup_dispatcher(dict(config), target=target).explain() for config in self.configs]
        assert any(route.variant for route in routes), "every config is refused, so nothing was checked"

    def test_run_agrees_with_the_reference(self, served: Dispatcher, target: str) -> None:
        inputs = _inputs(served)
        before = copy.deepcopy(inputs)
        result = served.run(check="full", **inputs)
        assert result.check and result.check.passed and result.check.coverage == 1
        assert result.target == get_device(target).target
        assert math.isnan(result.time_ms) if result.emulated else 0 < result.time_ms < math.inf
        for name in _arrays(inputs).keys() - set(served.op.overwrites(served.config, inputs)):
            assert inputs[name].tobytes() == before[name].tobytes(), f"the input {name} was changed"

    def test_an_option_is_right_or_refused(
        self, target: str, op_options: list[tuple[Op[Any, Any], Option]], request: pytest.FixtureRequest
    ) -> None:
        device, refusals, served = get_device(target), [], False
        for op, option in op_options:
            if isinstance(device, KernelDevice) and not self._configs_of(op):
                pytest.skip("a device that runs kernels tries only the ops in `configs`")
            verdicts: dict[str, str] = {}
            request.node.user_properties.append(
                (table.PROPERTY, (device.target, op.name, option.name, verdicts))
            )
            if (key := (type(self), op.name, device.target)) not in _backgrounds:
                _backgrounds[key] = backgrounds(op, self._configs_of(op), device)
            refusals += try_option(option, _backgrounds[key], device, verdicts)
            served |= RIGHT in verdicts.values()
        if not served:
            pytest.skip(refusals[0] if refusals else "no valid call has it")

    def test_views_are_read_like_copies(self, served: Dispatcher) -> None:
        inputs = _inputs(served)
        views = {name: awkward_view(value) for name, value in _arrays(inputs).items()}
        if (explanation := served.explain(**inputs | views)).variant is None:
            pytest.skip(str(explanation))
        assert served.verify(served(**inputs | views), check="full", **inputs).passed

    def test_each_thread_gets_its_own_answer(self, served: Dispatcher) -> None:
        calls = [_inputs(served, seed) for seed in range(3)]
        with ThreadPoolExecutor(len(calls)) as pool:
            outputs = list(pool.map(lambda inputs: served(**inputs), calls))
        for seed, output in enumerate(outputs):  # A call may have overwritten its inputs.
            assert served.verify(output, check="full", **_inputs(served, seed)).passed

    def _configs_of(self, op: Op[Any, Any]) -> list[Mapping[str, Any]]:
        return [config for config in self.configs if match(dict(config).get("op"), [op.name])]


def _backend(target: str) -> Backend:
    return parse_target(target)[0]


def _inputs(dispatcher: Dispatcher, seed: int = 0) -> dict[str, Any]:
    return dispatcher.op.sample_inputs(dispatcher.config, np.random.default_rng(seed))


def _arrays(inputs: Mapping[str, Any]) -> dict[str, Array]:
    return {name: value for name, value in inputs.items() if isinstance(value, np.ndarray) and value.ndim}
