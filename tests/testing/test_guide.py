"""Holds docs/plugins.md to its word."""

import re
from pathlib import Path

import pytest

from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import Kernel, compile_cached
from tests.plugins import install, python

GUIDE = (Path(__file__).resolve().parents[2] / "docs" / "plugins.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)


# Most of the time goes into the search for an attention call that the backend serves.
@pytest.mark.parametrize("chosen", ["not fmha", pytest.param("", id="all", marks=pytest.mark.sweep)])
def test_the_guides_backend_passes_the_suite(tmp_path, chosen):
    plugin, test, *_ = BLOCKS
    (tmp_path / "test_numpy.py").write_text(test)
    done = python(install(tmp_path, "numpy", plugin), "-m", "pytest", "-q", "-rp", "-k", chosen)
    assert done.returncode == 0, done.stdout
    assert re.search(r"PASSED \S+test_run_agrees_with_the_reference\S+softmax", done.stdout)
    assert re.search(r"^reduce +right .*data_type=fp16", done.stdout, re.MULTILINE)
    assert re.search(r"^reduce +refused +function=log_softmax", done.stdout, re.MULTILINE)
    done = python(tmp_path, "-m", *re.search(r"^dispatcher validate .*", GUIDE, re.MULTILINE)[0].split())
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.sweep
def test_the_guides_backend_fails_if_it_refuses_too_little(tmp_path):
    plugin, test, *_ = BLOCKS
    configs = [{"op": op} for op in ("rope", "fmha", "fmha_bwd")]  # Leaving reduce out hides nothing.
    (tmp_path / "test_numpy.py").write_text(f"{test}    configs = {configs}")
    careless = plugin.replace('call.config.function == "softmax"', '"softmax" in str(call.config.function)')
    done = python(install(tmp_path, "numpy", careless), "-m", "pytest", "-q", "-k", "other")
    assert "function='log_softmax'" in done.stdout
    assert "1 failed" in done.stdout and "The option is typical calls (dense)" in done.stdout
    assert re.search(r"^reduce +FAILED \(dense\) +typical calls$", done.stdout, re.MULTILINE)


@pytest.mark.parametrize("emulated", ["emu:gfx942", "emu:gfx1100", "emu:sm_80"])
def test_every_public_arch_name_exists(emulated):
    rows = re.search(r"^\| Macros.*?\n\n", GUIDE, re.DOTALL | re.MULTILINE)[0]
    names = set(re.findall(r"`(\w+)`", rows)) - {"KD_AMD", "KD_NVIDIA"}
    lines = [
        f"#ifndef {n}\n#error {n}\n#endif" if n.startswith("KD_") else f"using kd::{n};"
        for n in sorted(names)
    ]
    text = "\n".join(['#include "arch/matrix.h"', "namespace uses {", *lines, "}", "KD_KERNEL(names) {}"])
    device = get_device(emulated)
    kernel = Kernel("names.cpp", "names", 64, {"unused": "i32"}, headers={"names.cpp": text})
    assert len(names) > 50
    assert compile_cached(device.compiler, kernel.source(device.arch))
