"""Our kernels' machine code, from each of AMD's compilers. `make test-isa` runs a larger suite."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from dispatcher_isa.device import IsaDevice

from dispatcher import setup_dispatcher
from dispatcher.support.resources import KERNEL_DIR
from dispatcher.validation.suite import Suite
from tests.backends.hip.toolchains import FIVE, ROOT, python_with_rocm7

EVERY_FILE = Path(__file__).with_name("every_file.toml")
SUITE = os.environ.get("DISPATCHER_TEST_ISA_SUITE")
KNOWN = {"hiprtc-6.3": [name for name in FIVE if name != "gfx950"], "hiprtc-7.2": FIVE, "clang": FIVE}
EVERY_CASE = slice(None)
USUAL = {
    ("clang", "gfx950"): EVERY_CASE,
    ("hiprtc-6.3", "gfx1100"): slice(0, None, 4),
    ("hiprtc-7.2", "gfx1201"): slice(2, None, 4),
}


def run(compiler, name, part):
    is_usual = USUAL.get((compiler, name)) == part
    marks = [pytest.mark.hiprtc] * (compiler == "hiprtc-6.3") + [pytest.mark.sweep] * (not is_usual)
    label = f"{compiler}-{name}" + "-part" * (part != EVERY_CASE)
    return pytest.param(compiler, name, part, marks=marks, id=label)


RUNS = [run(compiler, name, EVERY_CASE) for compiler in KNOWN for name in KNOWN[compiler]]
RUNS += [run(*pair, part) for pair, part in USUAL.items() if part != EVERY_CASE and not SUITE]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("compiler", "name", "part"), RUNS)
def test_every_case_passes(compiler, name, part):
    if compiler == "hiprtc-7.2":
        python_with_rocm7()
    arguments = ("validate", SUITE or EVERY_FILE, "--target", f"isa:{name}", "--workers", "1", "--json")
    cases = list(Suite(SUITE or EVERY_FILE).names)[part]
    if part != EVERY_CASE:
        arguments += tuple(f"--case={case}" for case in cases)
    command = (ROOT / "scripts/with_amd_compiler.sh", compiler, "-m", "dispatcher", *arguments)
    environment = os.environ | {"DISPATCHER_PYTHON": sys.executable}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    outcomes = [(case["name"], outcome) for case in report["cases"] for outcome in case["outcomes"]]
    # An unknown instruction makes a case unsupported, which alone would not fail the validation.
    assert [(case, it["message"]) for case, it in outcomes if it["status"] != "passed"] == []
    assert len(outcomes) == len(cases)
    assert compiler.replace("-", " ") in json.dumps(report["devices"])


def test_the_part_launches_every_kernel_file(isa, monkeypatch):
    launched, launcher = set(), IsaDevice.launcher

    def recording(device, function, launch):
        launched.add(launch.kernel.file)
        return launcher(device, function, launch)

    monkeypatch.setattr(IsaDevice, "launcher", recording)
    for case in Suite(EVERY_FILE):
        dispatcher = setup_dispatcher(case.config, isa("gfx950"))
        dispatcher(**dispatcher.op.sample_inputs(case.config, np.random.default_rng(0), **case.sizes))
    files = {path.relative_to(KERNEL_DIR).as_posix() for path in KERNEL_DIR.rglob("*.cpp")}
    # tests/check executes the screens, which no emulated call launches.
    assert {file for file in files - launched if not file.startswith("screen/")} == {
        "fmha/forward/hopper.cpp",
        "fmha/backward/hopper.cpp",
        "gemv/gemm/hopper.cpp",
    }
