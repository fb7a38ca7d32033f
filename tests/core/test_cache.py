"""The compile cache: its key, its faults, its privacy and its size."""

import errno
import hashlib
import os
import stat
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from dispatcher import CompileError, DispatcherError, ReduceConfig, fn, setup_dispatcher
from dispatcher.core.compile import cache
from dispatcher.plugin import Compiler, Kernel, Source, compile_cached, get_architecture

SOURCE = Source("entry", "main", {"a.h": "first"})
SM_80 = get_architecture("sm_80")


class Counting(Compiler):
    name = identity = "counting 1.0 -O2"
    compiles = 0

    def compile(self, source):
        self.compiles += 1
        if source.main == "wrong":
            raise CompileError("refused")
        return source.main.encode() * 250


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPATCHER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def compiler(folder):
    return Counting()


def misses(compiler, *sources):
    before = compiler.compiles
    for source in sources:
        assert compile_cached(compiler, source) == source.main.encode() * 250
    return compiler.compiles - before


def test_each_change_is_a_miss_once(compiler):
    changes = [{"headers": {"a.h": "second"}}, {"headers": {"b.h": "first"}}, {"main": "b"}, {"entry": "b"}]
    sources = [SOURCE, *(replace(SOURCE, **change) for change in changes)]
    for compiler.identity in ("counting 1.0 -O2", "counting 1.0 -O3", "counting 1.1 -O2"):
        assert [misses(compiler, *sources) for _ in range(2)] == [5, 0]


def test_a_header_changed_on_disk_or_another_architecture(compiler, tmp_path):
    (tmp_path / "kernel.cpp").write_text('#include "inner.h"')
    kernel = Kernel("kernel.cpp", "entry", 32, {}, include_dirs=(tmp_path,))
    for text in ("// one", "// two"):
        (tmp_path / "inner.h").write_text(text)
        sources = [kernel.source(get_architecture(name)) for name in ("sm_80", "sm_86", "gfx942", "sm_80")]
        assert misses(compiler, *sources) == 3


def test_a_changed_function_body_or_captured_constant(compiler):
    def source(function):
        return setup_dispatcher(ReduceConfig(function=function)).kernels(SM_80)[0].source(SM_80)

    def times(factor):
        return lambda x: fn.sum(x * factor)

    functions = [times(2.0), times(3.0), lambda x: fn.sum(x + 2.0), times(2.0)]
    assert [misses(compiler, source(function)) for function in functions] == [1, 1, 1, 0]


def test_an_entry_of_the_first_release_is_still_read(compiler, folder):
    folder.mkdir(parents=True, mode=0o700)
    name = "c8febacde5bc3cb11bcbee71a0e0b498f1d00551b384c77ba3afc6991ae12c9e.kernel"
    (folder / name).write_bytes(hashlib.sha256(b"stored").digest() + b"stored")
    assert compile_cached(compiler, SOURCE) == b"stored"


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:-1] + b"?"],
)
def test_a_damaged_entry_is_a_miss_and_is_mended(compiler, folder, damage):
    misses(compiler, SOURCE)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert misses(compiler, SOURCE, SOURCE) == 1


def test_a_failed_compile_is_not_stored(compiler, folder):
    with pytest.raises(CompileError):
        compile_cached(compiler, replace(SOURCE, main="wrong"))
    assert not list(folder.iterdir())


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("step", "code"), [("tempfile.mkstemp", errno.EROFS), ("pathlib.Path.replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_folder_still_serves_what_it_has(compiler, folder, monkeypatch, step, code):
    misses(compiler, SOURCE)
    for name in (step, "os.utime"):  # File modes would not stop root.
        monkeypatch.setattr(name, failing(OSError(code, os.strerror(code))))
    with pytest.warns(RuntimeWarning, match=f"{os.strerror(code)}.*DISPATCHER_CACHE_DIR"):
        assert misses(compiler, SOURCE, replace(SOURCE, main="new")) == 1
    assert len(list(folder.iterdir())) == 1


def test_a_file_where_the_folder_should_be(compiler, folder):
    folder.parent.write_text("mine")
    with pytest.warns(RuntimeWarning, match="cannot create it"):
        assert misses(compiler, SOURCE) == 1
    assert folder.parent.read_text() == "mine" and cache.cache_info().entries == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_write_leaves_nothing(compiler, folder, monkeypatch, error):
    monkeypatch.setattr(Path, "replace", failing(error))
    with pytest.raises(error):
        compile_cached(compiler, SOURCE)
    assert not list(folder.iterdir())


def test_the_folder_is_private_whatever_the_umask(compiler, folder):
    before = os.umask(0)
    try:
        misses(compiler, SOURCE)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, *folder.iterdir())]
    assert modes == [0o700, 0o700, 0o600]


def test_a_folder_that_others_can_write_to_is_not_trusted(compiler, folder):
    misses(compiler, SOURCE)
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write to it"):
        assert misses(compiler, SOURCE) == 1


def test_the_entries_used_longest_ago_go_and_so_do_abandoned_writes(compiler, folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 900)  # Three entries.
    a, b, c, d = (replace(SOURCE, main=letter) for letter in "abcd")
    misses(compiler, a, b, c)
    abandoned, busy = (f"{digit * 64}xyz.partial" for digit in "01")
    theirs = ["notes.partial", "notes.txt", "saxpy.kernel"]
    for name in (abandoned, *theirs):
        (folder / name).write_bytes(bytes(1000))
    names = [f"{cache.cache_key(compiler, source)}.kernel" for source in (a, b, c)]
    for age, name in enumerate([*names, abandoned, *theirs]):
        os.utime(folder / name, (age, age))
    (folder / busy).touch()
    assert misses(compiler, a, d) == 1 and cache.cache_info().bytes <= 900
    assert misses(compiler, a, c, d) == 0 and (folder / busy).exists() and not (folder / abandoned).exists()
    assert cache.clear_cache().entries == 3 and sorted(path.name for path in folder.iterdir()) == theirs


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), CompileError(f"as: {os.strerror(errno.EDQUOT)}")],
)
def test_a_full_temporary_folder_is_named_with_the_fix(compiler, error):
    compiler.compile = Mock(side_effect=error)
    with pytest.raises(DispatcherError, match="set TMPDIR") as caught:
        compile_cached(compiler, SOURCE)
    assert tempfile.gettempdir() in str(caught.value)
    assert not isinstance(caught.value, CompileError)
