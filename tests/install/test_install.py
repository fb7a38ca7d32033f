"""The package as a stranger gets it: in a clean environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
UV = (sys.executable, "-m", "uv")

# CPU seconds, which other work on the machine does not stretch.
TIMED = """
import os, runpy, sys
runpy.run_path(sys.argv[1])
print(sum(os.times()[:4]))
"""
IMPORT = """
import json, sys, time
start = time.process_time()
import dispatcher
seconds = time.process_time() - start
dispatcher.setup_dispatcher(dispatcher.FmhaKernelConfig())
print(json.dumps([seconds, dispatcher.__file__, list(sys.modules)]))
"""
PLOT = """
from dispatcher.bench.plot import plot
from dispatcher.bench.results import *
row = RowResult("g", "r", "device", 1, 0, [Timing("ours", True, True, 1), Timing("peer", False, True, 2)])
assert plot(BenchReport(BenchMachine("", "", {}, 1, 1), [], [row]), "png")
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


class Environment:
    """A new virtual environment, with an empty compile cache and a folder to work in."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        run(sys.executable, "-m", "venv", "--without-pip", self.bin.parent)
        kept = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("PYTHON", "PYTEST", "DISPATCHER", "ROCM"))
        }
        self.variables = kept | {"DISPATCHER_CACHE_DIR": str(folder / "cache")}
        shutil.copy(ROOT / "examples" / "demo.py", folder)

    def install(self, *requirements):
        run(*UV, "pip", "install", "--python", self.bin / "python", *requirements, cwd=self.folder)

    def run(self, program, *arguments):
        return run(self.bin / program, *arguments, cwd=self.folder, env=self.variables)

    def run_demo(self):
        *lines, seconds = self.run("python", "-c", TIMED, "demo.py").splitlines()
        assert [line.split()[1:4] for line in lines[:2]] == [[v, "check", "passed:"] for v in ("mfma", "mma")]
        return float(seconds)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that is whole too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--installer", "uv", "--outdir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.install("--compile-bytecode", wheel)
    return environment


def test_the_wheel_is_pure_whole_and_takes_no_generic_name(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    packages = {"dispatcher", "dispatcher_cuda", "dispatcher_emu", "dispatcher_hip", "dispatcher_isa"}
    info = f"kernel_dispatcher-{PROJECT['version']}.dist-info"
    assert {name.split("/")[0] for name in names} == {*packages, info}
    shipped = [path for folder in ("kernel_src", "configs") for path in (ROOT / folder).rglob("*.*")]
    wanted = {f"dispatcher/{path.relative_to(ROOT)}" for path in shipped}
    assert wanted | {f"{package}/py.typed" for package in packages} | {f"{info}/licenses/LICENSE"} <= names


def test_importing_is_quick_and_loads_no_runtime(installed):
    seconds, file, modules = json.loads(installed.run("python", "-c", IMPORT))
    assert seconds < 0.5
    assert Path(file).is_relative_to(installed.folder)
    assert not {"cuda", "cupy", "hip", "ray", "torch"} & set(modules)


def test_the_wheel_runs_the_demo(installed):
    assert installed.run_demo() < 30


@pytest.mark.sweep
def test_pip_installs_the_git_url_and_it_runs_with_no_compiler_on_the_machine(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    environment = Environment(tmp_path)
    requirement = f"kernel-dispatcher[emu] @ git+{ROOT.as_uri()}".replace("///", "//localhost/")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        environment.bin / "python",
        "install",
        "--no-compile",
        requirement,
    )
    environment.variables = {"PATH": str(environment.bin), "HOME": str(tmp_path / "home")}
    assert environment.run_demo() < 30
    assert "zig" in environment.run("dispatcher", "devices")
    shutil.rmtree(environment.bin.parent)


@pytest.mark.sweep
def test_the_lowest_declared_versions(wheel, tmp_path):
    extras = PROJECT["optional-dependencies"]
    declared = [*PROJECT["dependencies"], *extras["cuda12"], *extras["plot"]]
    environment = Environment(tmp_path)
    # CuPy can do nothing without a GPU.
    environment.install("--resolution", "lowest-direct", wheel, *(r for r in declared if "cupy" not in r))
    environment.run_demo()
    for arguments in (
        "--help",
        "run rope_fp16 -t emu --output q.safetensors",
        "run rope_fp16 -t emu --check sample --json",
        "validate --case *rope* -t emu --save saved --html page.html --junit junit.xml",
        "validate --case *rope* -t emu:sm_80 --save other",
        "compare saved other",
        "compile fmha_causal --arch sm_80 --arch sm_90",
        "layout gfx942",
        "cache info",
    ):
        assert environment.run("dispatcher", *arguments.split())
    assert "NVRTC 12." in environment.run("dispatcher", "devices")
    environment.run("python", "-c", PLOT)


@pytest.mark.sweep
@pytest.mark.parametrize(("extra", "runtime"), [("cuda12", "-cu12==12."), ("cuda13", "==13.")])
def test_a_cuda_extra_resolves_with_a_pytorch_for_the_same_cuda(extra, runtime):
    wanted = f"{ROOT}[{extra},torch,transformers]"
    pinned = run(*UV, "pip", "compile", "-", "--python", sys.executable, input=wanted)
    (line,) = (line for line in pinned.splitlines() if line.startswith("nvidia-cuda-runtime"))
    assert line.startswith(f"nvidia-cuda-runtime{runtime}")


@pytest.mark.sweep
@pytest.mark.parametrize("plugin", ["swiglu", "torch_backend"])
def test_an_example_plugin_installs_and_passes_its_own_tests(installed, plugin):
    source = shutil.copytree(ROOT / "examples" / "plugins" / plugin, installed.folder / plugin)
    if plugin == "torch_backend":
        _lend("torch", next(installed.bin.parent.glob("lib/*/site-packages")))
    installed.install("--no-deps", source)
    installed.install("pytest")
    devices = json.loads(installed.run("dispatcher", "devices", "--json"))
    assert devices["plugin_failures"] == []
    assert plugin.removesuffix("_backend") in [
        *devices["ops"],
        *(each["name"] for each in devices["backends"]),
    ]
    assert " passed" in installed.run("pytest", "-q", source / "tests")


def _lend(name, site):
    """Links our own copy of a distribution and of what it needs, which may be gigabytes to fetch."""
    distribution = metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            _lend(requirement.name, site)
