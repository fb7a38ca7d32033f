"""Which device host arrays go to."""

import warnings

import pytest

from dispatcher import InputError, UnsupportedError, setup_dispatcher
from dispatcher.core.plugins import targets
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import Backend, BackendStatus
from dispatcher.validation.jobs import probe
from tests.core.lab import numbers


class Gpu(Backend):
    device = None

    def __init__(self, name, priority, status):
        self.name, self.priority, self._status = name, priority, status

    def status(self):
        if isinstance(self._status, Exception):
            raise self._status
        return self._status


@pytest.fixture
def machine(monkeypatch):
    """Gives the machine these backends and the emulator, and no other."""

    def machine(*backends):
        known = {"emu": registry().backend("emu")} | {backend.name: backend for backend in backends}
        monkeypatch.setattr(registry(), "backends", known)

    targets._best_device.cache_clear()
    yield machine
    targets._best_device.cache_clear()


def test_the_argument_then_the_config_then_the_environment(axpy, monkeypatch):
    monkeypatch.setenv("DISPATCHER_TARGET", "emu:gfx90a")
    config = {"target": "emu:gfx950"}
    assert axpy("emu:sm_80").explain().target == "emu:sm_80"
    assert axpy().explain().target == "emu:gfx90a"
    assert setup_dispatcher({"op": "axpy", **config}).explain().target == "emu:gfx950"
    assert setup_dispatcher({"op": "axpy", **config}, "emu:sm_80").explain().target == "emu:sm_80"


@pytest.mark.parametrize("typed", ["EMU:GFX942", " emu : gfx942 ", "emu"])
def test_a_target_as_people_type_it(axpy, monkeypatch, typed):
    monkeypatch.setenv("DISPATCHER_TARGET", typed)
    assert axpy().explain().target == axpy(typed).explain().target == "emu:gfx942"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cdua", "unknown backend 'cdua'; did you mean 'cuda'"),
        ("emu:gfx924", "did you mean 'gfx942'"),
        ("emu:", "names no device"),
        ("", "unknown backend ''"),
        (0, "target is 0; expected a string"),
    ],
)
def test_a_wrong_target_is_told_at_once(axpy, target, message):
    with pytest.raises(InputError, match=message):
        axpy(target)


def test_with_no_gpu_the_emulator_and_one_warning(axpy, machine, monkeypatch):
    machine(Gpu("absent", 10, BackendStatus(problem="no GPU")))
    monkeypatch.setenv("DISPATCHER_TARGET", "")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [axpy().run(numbers(rows)) for rows in (1, 2)]
    assert [(result.target, result.emulated) for result in results] == [("emu:gfx942", True)] * 2
    assert [str(warning.message)[:36] for warning in caught] == ["no GPU found: running on emu:gfx942,"]


def test_an_unusable_gpu_is_an_error_that_names_the_fix(axpy, machine):
    machine(Gpu("broken", 10, BackendStatus(problem="no driver", fix="Install it.", hardware_present=True)))
    with pytest.raises(UnsupportedError, match=r"present but unusable\. broken: no driver\. Install it\."):
        axpy()(numbers())
    assert axpy("emu:sm_80").run(numbers()).check.passed


@pytest.mark.filterwarnings("error")
def test_the_best_usable_gpu_wins_even_if_registered_late(axpy, remote, machine):
    second = targets.get_device("remote:1")
    lesser, better = Gpu("a", 1, BackendStatus([remote])), Gpu("b", 2, BackendStatus([second, remote]))
    broken = Gpu("broken", 10, BackendStatus(problem="no driver", hardware_present=True))
    machine(broken, lesser)
    assert axpy().explain().target == "remote:0"
    machine(broken, lesser, better)
    assert axpy().explain().target == "remote:1"


def test_a_backend_that_raises_is_named_and_passed_over(axpy, remote, machine):
    machine(Gpu("raising", 10, OSError("lost")), Gpu("sound", 1, BackendStatus([remote])))
    with pytest.warns(RuntimeWarning, match="'raising' failed: lost"):
        assert axpy().explain().target == "remote:0"


def test_validation_notes_each_gpu_that_it_leaves_out(remote, machine):
    broken = Gpu("broken", 5, BackendStatus(problem="no driver", hardware_present=True))
    backend = registry().backend("remote")
    backend.priority = 1
    machine(Gpu("raising", 10, OSError("lost")), broken, backend)
    found = probe([], spread=False)
    assert list(found.devices) == ["remote:0", "remote:1"] and list(probe([], spread=True).devices) == [
        "remote"
    ]
    assert found.left_out == [
        "broken: no driver.",
        "the backend 'raising' failed: lost",
    ]
    machine(broken)
    with pytest.raises(UnsupportedError, match="present but unusable"):
        probe([], spread=False)
