import json
import sys
import types

import pytest

from dispatcher import DispatcherError, register_plugin
from dispatcher.core.plugins import registry as registry_module
from dispatcher.plugin import Backend, BackendStatus, hookimpl
from tests.plugins import install, python

PRELUDE = """
from dispatcher.plugin import Backend, BackendStatus, hookimpl

class Mine(Backend):
    name = "mine"
    def status(self): return BackendStatus()
    def device(self, spec): raise NotImplementedError
"""
HOOK = "@hookimpl\ndef dispatcher_backends(): return [Mine()]\n"

# The source after the prelude, and a part of the cause.
BROKEN = {
    "missing_import": ("import not_installed_anywhere", "No module named 'not_installed_anywhere'"),
    "syntax": ("def (", "SyntaxError"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "raises": (HOOK + "@hookimpl\ndef dispatcher_ops(): raise OSError('no licence')", "OSError: no licence"),
    "raises_midway": ("@hookimpl\ndef dispatcher_backends():\n yield Mine()\n 1 / 0", "ZeroDivisionError"),
    "misspelt": (HOOK.replace("backends", "backend"), "did you mean 'dispatcher_backends'"),
    "undecorated": (HOOK.replace("@hookimpl\n", ""), "lacks the @hookimpl"),
    "with_argument": (HOOK.replace("backends()", "backends(config)"), "config"),
    "newer": (HOOK + "API_VERSION = 2", "API_VERSION 2"),
    "a_class": (HOOK.replace("Mine()", "Mine"), "expected Backend instances"),
    "nameless": ("del Mine.name\n" + HOOK, "name"),
    "no_return": (HOOK.replace("return ", ""), "gave None"),
    "empty": ("", "no hook"),
}
RUN = """
import numpy, dispatcher
rope = dispatcher.setup_dispatcher({"op": "rope", "data_type": "bf16", "hdim": 64}, target="emu:sm_80")
print(rope.run(**rope.op.sample_inputs(rope.config, numpy.random.default_rng(0))).check.passed)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, (source, _) in BROKEN.items():
        install(site, name, PRELUDE + source)
    install(site, "sound", PRELUDE.replace("mine", "sound") + HOOK)
    probe = PRELUDE.replace("mine", "bad_probe").replace("return BackendStatus()", "raise OSError('no bus')")
    return install(site, "bad_probe", probe + "Mine.priority = 99\n" + HOOK)


@pytest.fixture(scope="module")
def devices(site):
    done = python(site, "-m", "dispatcher", "devices", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", BROKEN)
def test_devices_names_a_broken_plugin_and_its_cause(devices, name):
    causes = {failure["plugin"]: failure["cause"] for failure in devices["plugin_failures"]}
    assert BROKEN[name][1] in causes[name]


def test_the_others_keep_working_and_a_broken_one_leaves_nothing_behind(site, devices):
    backends = {backend["name"]: backend for backend in devices["backends"]}
    assert backends.keys() == {"cuda", "hip", "emu", "isa", "sound", "bad_probe"}
    assert "no bus" in backends["bad_probe"]["problem"]
    assert {failure["plugin"] for failure in devices["plugin_failures"]} == BROKEN.keys()
    assert python(site, "-c", RUN).stdout == "True\n"


def test_an_unknown_target_mentions_the_plugins_that_failed(site):
    done = python(site, "-c", RUN.replace("emu:sm_80", "mine"))
    assert "unknown backend 'mine'" in done.stderr and "no licence" in done.stderr


TWO_TAKEN_NAMES = """
class Other(Mine):
    name, priority = "cuda", 99

@hookimpl
def dispatcher_backends(): return [Other(), Mine()]
"""
EVERY_DOOR = """
from dispatcher import DispatcherError, setup_dispatcher
from dispatcher.fmha_utils import detect_gpu_arch
from dispatcher.validation.jobs import probe

doors = [lambda: setup_dispatcher({"op": "rope"}, "emu"), lambda: setup_dispatcher({"op": "rope"}).explain()]
for door in [*doors, detect_gpu_arch, lambda: probe([], False)]:
    try:
        door()
    except DispatcherError as error:
        print(error)
"""


@pytest.mark.parametrize("name", ["before", "emu", "later"])
def test_a_name_that_two_plugins_offer_is_an_error_whichever_loads_first(tmp_path, name, monkeypatch):
    monkeypatch.delenv("DISPATCHER_TARGET", raising=False)
    source = PRELUDE.replace("mine", "emu") + TWO_TAKEN_NAMES
    errors = python(install(tmp_path, name, source), "-c", EVERY_DOOR).stdout.splitlines()
    assert [error.partition("both offer the backend ")[2] for error in errors] == ["emu", *["cuda"] * 3]
    assert all(repr(name) in error for error in errors)


def test_register_plugin_adds_one_with_no_install_and_refuses_a_taken_name(monkeypatch):
    monkeypatch.setattr(registry_module, "_registry", None)

    class Mine(Backend):
        name = "mine"
        status, device = BackendStatus, None

    class Plugin:
        @hookimpl
        def dispatcher_backends(self):
            return [Mine()]

    register_plugin(Plugin())
    first = registry_module.registry().backend("mine")
    with pytest.raises(DispatcherError, match="both offer the backend mine"):
        register_plugin(type("Other", (Plugin,), {})())
    assert registry_module.registry().backend("mine") is first


@pytest.mark.parametrize("plugin", ["Plugin()", "sys.modules[__name__]"])
def test_a_cell_that_registers_a_plugin_can_be_run_twice(monkeypatch, plugin):
    monkeypatch.setattr(registry_module, "_registry", None)
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    cell = f"""
import sys
from dispatcher import register_plugin
from dispatcher.plugin import Backend, hookimpl

class Mine(Backend):
    name, status, device, priority = "mine", None, None, EDITION

@hookimpl
def dispatcher_backends(): return [Mine()]

class Plugin:
    dispatcher_backends = staticmethod(dispatcher_backends)

register_plugin({plugin})
"""
    for edition in (-1, -2):
        exec(cell.replace("EDITION", str(edition)), vars(notebook))
        assert registry_module.registry().backend("mine").priority == edition
    assert len(registry_module.registry().registered) == 1
