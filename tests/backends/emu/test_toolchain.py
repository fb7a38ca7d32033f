"""Finding a compiler, and the builds of the runtime that this machine would not choose."""

import importlib.util
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from dispatcher_emu import toolchain
from dispatcher_emu.backend import EmuBackend
from dispatcher_emu.compiler import HostCompiler

from dispatcher import UnsupportedError
from dispatcher.plugin import Source
from tests.backends.emu.test_process import python

needs_zig = pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="ziglang is not installed")

EXERCISE = """
    from tests.kernel_src.arch.test_matrix import test_a_product_feeds_the_next_from_registers as check_chain
    from tests.kernel_src.conversions import HALVES, check_narrowing, check_widening
    check_rotation(3)
    for check in (check_chain, check_narrowing, check_widening):
        check("emu", HALVES[0])
    from dispatcher.core.plugins.targets import get_device
    print(get_device("emu").compiler.identity)"""


@pytest.fixture
def bare_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("DISPATCHER_EMU_CXX", raising=False)
    toolchain._find.cache_clear()
    yield tmp_path
    toolchain._find.cache_clear()


@pytest.mark.sweep
@needs_zig
def test_with_no_system_compiler_zig_builds_everything(bare_path):
    result = python(EXERCISE)
    assert result.stdout.startswith("zig "), result.stderr


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_portable_build_with_ucontext_and_conversions_in_software(monkeypatch):
    monkeypatch.setenv("DISPATCHER_EMU_CXX", "g++ -DKD_EMU_UCONTEXT")
    result = python(
        "\n    import dispatcher_emu.compiler; dispatcher_emu.compiler.cpu_flags = tuple" + EXERCISE
    )
    assert "-DKD_EMU_UCONTEXT" in result.stdout and "f16c" not in result.stdout, result.stderr


@needs_zig
def test_a_broken_system_compiler_is_passed_over(bare_path):
    (bare_path / "g++").write_text("#!/bin/sh\nexit 1\n")
    (bare_path / "g++").chmod(0o755)
    assert toolchain.find_toolchain().name.startswith("zig ")


def test_with_no_compiler_at_all_the_fix_is_named(bare_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    status = EmuBackend().status()
    assert not status.devices and "no C++ compiler" in status.problem and "[emu]" in status.fix
    with pytest.raises(UnsupportedError, match=r"pip install '\.\[emu\]'"):
        EmuBackend().device(None)


@pytest.mark.parametrize("chosen", ["no-such-compiler", "false", "'unclosed"])
def test_a_chosen_compiler_that_does_not_work_is_an_error(monkeypatch, chosen):
    monkeypatch.setenv("DISPATCHER_EMU_CXX", chosen)
    with pytest.raises(UnsupportedError, match=f"DISPATCHER_EMU_CXX is .*{chosen}"):
        EmuBackend().device(None)


def test_a_compiler_that_is_too_old_is_refused_with_the_oldest_versions(monkeypatch):
    monkeypatch.setenv("DISPATCHER_EMU_CXX", "c++ -w -D__GNUC__=4 -D__clang_major__=15")
    with pytest.raises(UnsupportedError, match=r"clang\+\+ from 16"):
        EmuBackend().device(None)


def test_the_cache_key_follows_compiler_flags_and_headers():
    one, other = (toolchain.Toolchain(("c++",), name, False) for name in ("c++ 1", "c++ 2"))
    choices = [
        (one, (), {}),
        (other, (), {}),
        (one, ("-O1",), {}),
        (one, (), {"a.h": "x"}),
        (one, (), {"a.h": "y"}),
    ]
    assert len({HostCompiler(*choice).identity for choice in choices}) == len(choices)


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")
def test_an_interrupted_compile_leaves_no_process(tmp_path):
    note = tmp_path / "pid"
    script = f"sleep 60 & echo $! > {note}; sleep 0.2; kill -INT {os.getpid()}; wait"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            toolchain.Toolchain(("sh", "-c", script), "slow", False).build(Source("k", "", {}), ())
    finally:
        signal.signal(signal.SIGINT, before)

    def is_alive():
        try:
            return Path(f"/proc/{note.read_text().strip()}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while is_alive() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_alive()


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_kernels_load_where_the_temporary_folder_refuses():
    result = python("""
        import tempfile
        def refuse(**options):
            raise PermissionError("failed to map segment from shared object")
        tempfile.NamedTemporaryFile = refuse
        check_rotation(3)
        data = np.zeros(128, np.int32)
        run("emu", "p.data[t] = 5;", data=data)
        print(data.sum())""")
    assert result.stdout.strip() == "640", result.stderr
