"""The commands, on a Python file with kernels."""

import json
import shlex
import sys

import pytest

from dispatcher import validate
from dispatcher.authoring.samples import cases
from dispatcher.authoring.scripts import kernels_in
from dispatcher.bench.measure import Measurement
from dispatcher.core.call.samples import read_sizes, sample_inputs
from dispatcher.core.plugins.gpus import Gpus
from dispatcher.core.plugins.targets import get_device
from dispatcher.hardware.architectures import get_architecture
from dispatcher.validation import jobs
from dispatcher.validation.drawing import RandomSuite
from tests.authoring.helpers import EXAMPLES
from tests.bench.fakes import MACHINE, FakeGpu, FakeRequest
from tests.cli.conftest import cli  # noqa: F401

SCRIPT = """
import sys
from pathlib import Path
from dispatcher import kernel, setup_dispatcher
from mine_helper import doubled

@kernel(Path(__file__).with_name("mine.cu"), signature="(N)->(N)", threads=64, grid=lambda N: -(-N // 64))
def twice(x):
    return doubled(x)

@kernel(Path(__file__).with_name("mine.cu"), signature="(n)->()", threads=64, grid=2, zero_outputs=True)
def count(x):
    return 128

again = setup_dispatcher(twice, "emu:sm_80")
print("loaded")
if __name__ == "__main__":
    sys.exit("ran as a program")
"""
SOURCE = """
__global__ void twice(const half* x, half* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] + x[i];
}
__global__ void count(const int* x, int* out, int n) {
  if (threadIdx.x == 0) *out += blockDim.x;
}
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "mine_helper.py").write_text("def doubled(x): return 2 * x")
    (tmp_path / "mine.py").write_text(SCRIPT)
    (tmp_path / "mine.cu").write_text(SOURCE)
    return tmp_path / "mine.py"


def test_validate_reports_each_kernel_with_its_line(cli, script):  # noqa: F811
    result = cli("validate", script, "-t", "emu:gfx942", "--workers", 1, "--json")
    outcomes = {case["name"]: case["outcomes"][0] for case in json.loads(result.stdout)["cases"]}
    assert result.exit_code == 1
    assert list(outcomes) == ["twice (N=1000)", "twice (N=1024)", "count (n=1000)", "count (n=1024)"]
    assert [outcome["status"] for outcome in outcomes.values()] == ["passed", "passed", "error", "error"]
    assert json.loads(result.stdout)["summary"] == "2 passed (the bound is an estimate), 2 error"
    race = outcomes["count (n=1000)"]
    assert "race" in race["message"] and "mine.cu:7: if (threadIdx.x == 0) *out +=" in race["message"]
    assert f"{script} '--case=count (n=1000)'" in race["command"]


def test_a_gpu_does_not_take_the_place_of_the_emulators(script, no_workers, monkeypatch):
    monkeypatch.delenv("DISPATCHER_TARGET", raising=False)
    monkeypatch.setattr(jobs, "find_gpus", lambda: Gpus([get_device("emu:sm_90")]))
    assert validate(script, cases="twice (N=1000)").targets == ["emu:sm_90", "emu:gfx942", "emu:sm_80"]


def test_the_smallest_case_has_a_command(cli, script):  # noqa: F811
    script.with_suffix(".cu").write_text(SOURCE.replace("x[i] + x[i]", "i == 70 ? x[i] : x[i] + x[i]"))
    report = validate(script, "emu:gfx942", cases="twice (N=1000)", shrink=True, workers=1)
    smallest = report.cases[0].outcomes[0].smallest
    assert smallest.sizes == {"n": 71} and "where:" not in smallest.message  # A trial is not diagnosed.
    again = cli(*shlex.split(smallest.command)[1:])
    assert again.exit_code == 1 and smallest.message in " ".join(again.stdout.split())


def test_run_and_compile_take_one_kernel(cli, script):  # noqa: F811
    result = cli("run", f"{script}:twice", "-t", "emu:gfx942", "--size", "N=70")
    assert result.exit_code == 0 and "twice: x float16[70]" in result.stdout
    result = cli("compile", f"{script}:twice", "--arch", "sm_90", "--json")
    assert [each["entry"] for each in json.loads(result.stdout)["kernels"]] == ["kd_twice"]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("mine.py", None, "has the kernels twice, count; choose one, as in"),
        ("mine.py:twise", None, "did you mean 'twice'"),
        ("mine.cu", None, "give a Python file whose @kernel has it"),
        ("lost.py", None, "lost.py is no file"),
        ("mine.py", "x = 1", "has no @kernel at its top level"),
        ("mine.py", "\n1 / 0", "mine.py:2: ZeroDivisionError"),
        ("mine.py", "\ndef f(:", "SyntaxError: invalid syntax (mine.py, line 2)"),
        ("mine.py", "raise SystemExit(0)", "mine.py:1: SystemExit"),
    ],
)
def test_a_wrong_file_is_bad_input(cli, script, name, text, problem):  # noqa: F811
    if text:
        script.write_text(text)
    result = cli("run", script.with_name(name))
    assert result.exit_code == 2 and problem in result.stderr


def test_random_cases_draw_the_sizes_and_vast_ones_are_refused(cli, script):  # noqa: F811
    drawn = {case.sizes["n"] for case in RandomSuite(f"{script}:twice", 8, 0, (), None)}
    assert len(drawn) > 4
    result = cli("run", f"{script}:twice", "-t", "emu", "--size", f"n={2**39}")
    assert result.exit_code == 2 and "hours" in result.stderr


def test_bench_times_and_checks_it(script):
    (row,) = FakeRequest(f"{script}:twice", sizes=(("n", "512"),)).rows(get_architecture("sm_80"))
    (timing,) = Measurement(row, FakeGpu(), MACHINE, lambda *_: None).run(1e-6, {}).timings
    assert (row.name, row.bytes, timing.problem) == ("twice (N=512)", 2048, None)
    assert timing.microseconds and timing.error_over_bound == 0


def test_a_gpu_and_an_emulator_agree(gpu_target):
    assert validate(EXAMPLES / "softmax.py", [gpu_target, "emu:gfx942"]).passed


PAIR = """
import numpy as np
from dispatcher import kernel

SOURCE = "__global__ void first(const float* x, float* y, float* out, int n, int N) { %s; }"

@kernel(SOURCE, signature="(n),(N)->(n)", threads=1, grid=1, sample_sizes=%s)
def first(x, y):
    return np.where(np.arange(len(x)), x, np.nan)
"""
ALL_BUT_ONE = "for (int i = 1; i < n; ++i) out[i] = x[i]"


def test_sizes_may_differ_in_letter_case_alone(cli, tmp_path):  # noqa: F811
    path = tmp_path / "pair.py"
    path.write_text(PAIR % (f"{ALL_BUT_ONE}; out[0] = NAN", "()"))
    (config,) = kernels_in(path)
    assert list(cases(config.definition)) == ["first (n=1000, N=779)", "first (n=1024, N=1024)"]
    for typed, lengths in [({"N": "3"}, [1000, 3]), ({"n": 5, "N": 3}, [5, 3])]:
        assert list(map(len, sample_inputs(config, read_sizes(config, typed), 0).values())) == lengths
    assert cli("run", path, "-t", "emu", "--size", "n=5", "--size", "N=3").exit_code == 0


@pytest.mark.parametrize(
    ("more", "problem"), [("", "out unwritten"), ("out[0] = NAN, y[2] = 0", "overwrites its input y")]
)
def test_validate_finds_faults_that_the_values_hide(tmp_path, more, problem):
    (tmp_path / "pair.py").write_text(PAIR % (f"{ALL_BUT_ONE}; {more}", {"n": 5, "N": 3}))
    (case,) = validate(tmp_path / "pair.py", targets=["emu"], workers=1).cases
    assert case.name == "first (n=5, N=3)"
    assert case.outcomes[0].status == "error" and problem in case.outcomes[0].message
