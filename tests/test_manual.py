"""Runs the Python, the commands and the TOML in the README, the docs and examples/."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import typer
from safetensors.numpy import save_file
from typer.testing import CliRunner

import dispatcher
from dispatcher.cli.app import app
from dispatcher.core.config.loading import load_config
from dispatcher.validation.suite import Suite

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
SHELL = re.compile(r"^( *)```(?:sh|bash|shell|console)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
TOML = re.compile(r"^( *)```toml\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# These need a GPU, a cluster or minutes. tests/testing/test_guide.py has the plugin, and runs its command.
ONLY_PARSED = {"bench", "tune", "report", "--random", "--ray", "numpy"}
STAND_INS = {"cuda": "emu:sm_80", "hip": "emu:gfx1100"}
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)")


def name_of(path):
    return str(path.relative_to(ROOT))


def blocks(pattern):
    return [
        (page, textwrap.dedent(block[2])) for page in PAGES for block in pattern.finditer(page.read_text())
    ]


def commands(page):
    lines = "".join(block for where, block in blocks(SHELL) if where == page).replace("\\\n", " ")
    return [shlex.split(words) for words in re.findall(r"(?:^|-m )dispatcher ([^#\n]*)", lines, re.MULTILINE)]


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Holds the files that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISPATCHER_TARGET", "emu:gfx942")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copy(ROOT / "configs/fmha_causal.toml", "attention.toml")
    shutil.copy(ROOT / "configs/rope_fp16.toml", "rope.toml")
    Path("my_suite.toml").write_text(TOML.search((ROOT / "docs/validation.md").read_text())[2])
    config = load_config("attention.toml")
    tensors = np.random.default_rng(0).standard_normal((3, 1, 2, 300, config.hdim_q)).astype(config.dtype)
    save_file(dict(zip(["query", "k", "v"], tensors, strict=True)), "layer.safetensors")


def run_script(script, folder):
    environment = os.environ | {"DISPATCHER_TARGET": "emu:gfx942"}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def page_case(page):
    is_slow = page.name in ("pytorch.md", "transformers.md")  # tests/pytorch has what they show.
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.sweep] * is_slow)


@pytest.mark.parametrize("page", [page_case(page) for page in PAGES if BLOCK.search(page.read_text())])
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    # Each block keeps its line numbers, and is in a file, where the tracer looks for a function's source.
    text, lines = page.read_text(), []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += textwrap.dedent(block[2]).splitlines()
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text("\n".join(lines))
    run_script(script, tmp_path)


def example_case(path):
    is_slow = any(word in path.read_text() for word in ("transformers", "CUDAGraph"))
    return pytest.param(path, id=name_of(path), marks=[pytest.mark.sweep] * is_slow)


@pytest.mark.parametrize("example", [example_case(path) for path in sorted(ROOT.glob("examples/*.py"))])
def test_an_example_runs(example, tmp_path):
    run_script(example, tmp_path)


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=name_of)
def test_the_commands_of_a_page_run_in_order(page, readers_folder, no_workers):
    for name, *arguments in commands(page):
        options = typer.main.get_command(app).commands[name].make_context(name, [*arguments]).params
        if ONLY_PARSED & {name, *arguments}:
            continue
        if name == "validate" and not options["case"] and ".py" not in "".join(arguments):
            arguments += ["--case", "rope"]  # The shipped suites have tests of their own.
        words = [name, *(STAND_INS.get(word, word) for word in arguments)]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, f"{words}\n{result.output}"
        written = map(options.get, ("out", "output", "html", "junit", "save", "svg"))
        assert all(Path(path).exists() for path in written if path)


@pytest.mark.parametrize("text", [pytest.param(text, id=page.name) for page, text in blocks(TOML)])
def test_a_toml_block_loads(text, readers_folder):
    fields = tomllib.loads(text)
    if "project" in fields:
        assert fields["project"]["entry-points"]["dispatcher"]
    else:
        Path("block.toml").write_text(text)
        assert len(Suite("block.toml"))  # A config is a suite of one case.


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in LINK.findall(prose):
        path = page.parent / (file or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_version_is_the_release():
    assert dispatcher.__version__ == metadata.version("kernel-dispatcher")
