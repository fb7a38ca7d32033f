"""A run passes only if it showed all that it was asked to, and a fault's command shows the fault."""

import json
import os
import shlex
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from dispatcher import InputError, register_plugin, validate
from dispatcher.core.plugins import registry
from dispatcher.plugin import BackendStatus, Variant, hookimpl
from dispatcher.validation import compare
from tests.validation import lab
from tests.validation.helpers import scale_suite

UNBOUNDED = {"name": "unbounded", "config": {"op": "scale", "bounded": False}}


class Offers:
    def __init__(self, backends=(), variants=()):
        self._backends, self._variants = backends, variants

    @hookimpl
    def dispatcher_backends(self):
        return list(self._backends)

    @hookimpl
    def dispatcher_variants(self):
        return list(self._variants)


class Working(lab.Lab):
    name, priority = "working", 2

    def status(self):
        return BackendStatus([self.device("good")])


class Dusty(lab.Lab):
    name, priority = "dusty", 1

    def status(self):
        return BackendStatus(problem="no driver", fix="Install it.", hardware_present=True)


class Raising(Dusty):
    def status(self):
        raise OSError("no driver")


class HalfUsable(Dusty):
    def status(self):
        return BackendStatus([self.device("close")], left_out=["dusty:1 has no driver"])


class Fastest(Variant):
    """Outranks RoPE's own variant."""

    op, name = "rope", "fastest"

    def __init__(self, fault):
        self._fault = fault

    def refusal(self, call, arch):
        return None

    def rank(self, call, arch):
        return 1 / 0 if self._fault == "rank" else 1e9

    def plan(self, call, arch):
        if self._fault == "crash":
            os._exit(3)
        if self._fault == "raise":
            raise KeyError("tile")
        own = next(each for each in registry.registry().variants("rope") if each.name != self.name)
        return replace(own.plan(call, arch), launches=())


@pytest.fixture
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registry", None)
    register_plugin(lab)


def errors(junit):
    return [error.text for error in ElementTree.parse(junit).iter("error")]


def test_a_vendor_that_ran_nothing_fails_the_run(cli, tmp_path, no_workers):
    case = {"config": {"op": "fmha", "hdim_q": 64}, "sizes": {"batch": 1, "seqlen_q": 9}, "variant": "mma"}
    targets = ["-t", "emu:sm_80", "-t", "emu:gfx942", "-t", "emu:gfx1100"]
    files = ["--junit", tmp_path / "junit", "--html", tmp_path / "page"]
    result = cli("validate", json.dumps({"case": case}), *targets, "--workers", 1, *files)
    summary = "1 passed, 2 unsupported; nothing ran on emu:gfx942; nothing ran on emu:gfx1100"
    assert result.exit_code == 1
    assert f"FAILED: {summary}" in result.stdout
    assert errors(tmp_path / "junit") == [summary]
    assert "<title>Failed" in (tmp_path / "page").read_text()


def test_a_target_may_skip_some_cases_but_not_all_of_them_also_in_a_saved_file(tmp_path, no_workers):
    suite, targets = scale_suite(sweep={"rows": [40, 41]}), ["lab:good", "lab:picky"]
    assert validate(suite, targets, workers=1, save=tmp_path / "both").passed
    assert not validate(suite, targets, workers=1, save=tmp_path / "odd", cases="*41*").passed
    report = compare(tmp_path / "both", tmp_path / "odd")
    assert (report.passed, report.gaps) == (False, ["nothing ran on odd: lab:picky"])


@pytest.mark.parametrize("backend", [Dusty, Raising, HalfUsable])
def test_a_gpu_that_is_left_out_fails_the_run_unless_the_targets_are_named(
    fresh_registry, tmp_path, backend, no_workers
):
    register_plugin(Offers([Working(), backend()]))
    report = validate(scale_suite(), workers=1, save=tmp_path / "every", junit=tmp_path / "junit")
    assert report.counts["passed"] and not report.passed
    assert "no driver" in errors(tmp_path / "junit")[0]
    assert validate(scale_suite(), "lab:good", workers=1, save=tmp_path / "named").passed
    assert "every: a GPU is left out" in compare(tmp_path / "every", tmp_path / "named").gaps[0]


def test_devices_names_a_gpu_that_is_left_out(fresh_registry, cli):
    register_plugin(Offers([HalfUsable()]))
    assert "unusable:  dusty:1 has no driver" in cli("devices").stdout


def test_an_inconclusive_case_fails_the_run(cli, tmp_path, no_workers):
    suite = json.dumps({"case": [*scale_suite()["case"], UNBOUNDED]})
    result = cli("validate", suite, "-t", "lab:good", "-t", "lab:wrong", "--json", "--junit", tmp_path / "j")
    unbounded = json.loads(result.stdout)["cases"][1]
    assert [outcome["status"] for outcome in unbounded["outcomes"]] == ["inconclusive"] * 2
    assert not unbounded["comparisons"] and len(errors(tmp_path / "j")) == 2
    result = cli("validate", suite, "-t", "lab:good", "--workers", 1)
    assert result.exit_code == 1 and "FAILED: 1 passed, 1 inconclusive" in result.stdout


def test_run_exits_1_where_the_check_is_inconclusive(cli, tmp_path):
    (tmp_path / "config").write_text(json.dumps(UNBOUNDED["config"]))
    result = cli("run", tmp_path / "config", "-t", "lab:good")
    assert result.exit_code == 1 and "inconclusive" in result.stdout


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("fault", "status"), [("idle", "failed"), ("raise", "error"), ("crash", "crashed")])
def test_the_command_names_the_plugins_variant(fresh_registry, cli, monkeypatch, fault, status):
    register_plugin(Offers(variants=[Fastest(fault)]))
    (outcome,) = validate("rope_fp16", "emu:gfx942", workers=1).cases[0].outcomes
    assert (outcome.status, outcome.variant) == (status, "fastest")
    words = shlex.split(outcome.command)[1:]
    if fault == "idle":
        assert cli(*words).exit_code == 1
    monkeypatch.setattr(registry, "_registry", None)  # As in a shell, which has no such plugin.
    result = cli(*words)
    assert result.exit_code == 2 and "rope has no variant 'fastest'" in result.stderr


def test_a_fault_in_a_registered_plugins_routing_gets_no_command_that_would_pass(fresh_registry):
    register_plugin(Offers(variants=[Fastest("rank")]))
    (outcome,) = validate("rope_fp16", "emu:gfx942", workers=1).cases[0].outcomes
    assert (outcome.status, outcome.command) == ("error", None)


def test_the_command_keeps_the_suites_timeout(no_workers):
    report = validate(scale_suite() | {"timeout": 77}, "lab:wrong", workers=1)
    assert report.cases[0].outcomes[0].command.endswith(" --timeout=77")


def test_a_forced_variant_never_replaces_a_cases_own():
    with pytest.raises(InputError, match="forces mma"):
        validate([{"config": {"op": "fmha"}, "variant": "mma"}], variant="mfma")
