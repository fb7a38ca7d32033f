"""Nothing that a dispatcher remembers outlives a change in what it was made from."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dispatcher import CompileError, MismatchError
from dispatcher.core.compile import loaded
from dispatcher.plugin import Kernel, PlanBuilder
from tests.core.lab import SOURCE, Axpy, Dense, numbers
from tests.support import on_target, to_host

EMU = "emu:sm_80"


class FromFiles(Dense):
    """Its kernel multiplies by a factor from a header."""

    def __init__(self, folder, encoding="utf-8"):
        super().__init__()
        self.folder, self.headers = folder, {}
        folder.mkdir(exist_ok=True)
        text = '#include "factor.h"\n' + SOURCE.replace("p.scale *", "1 * kFactor * p.scale *")
        (folder / "axpy.cpp").write_text(text, encoding)
        (folder / "factor.h").write_text("constexpr float kFactor = 1;")

    def double(self, file="factor.h"):
        """Keeps the file's size and its time of modification, as a copy that preserves times may."""
        path = self.folder / file
        before = path.stat()
        path.write_text(path.read_text().replace("= 1;", "= 2;").replace("1 * kFactor", "2 * kFactor"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def plan(self, call, arch):
        (launch,) = (plan := super().plan(call, arch)).launches
        kernel = replace(launch.kernel, headers=dict(self.headers), include_dirs=(self.folder,))
        return replace(plan, launches=(replace(launch, kernel=kernel),))


class AddsScratch(Dense):
    def plan(self, call, arch):
        (launch,), builder = super().plan(call, arch).launches, PlanBuilder()
        unwritten = builder.scratch(call.problem[0].shape, call.problem[0].dtype)
        builder.launch(launch.kernel, launch.grid, {**launch.arguments, "y": unwritten})
        return builder.build()


@pytest.mark.parametrize("file", ["axpy.cpp", "factor.h"])
def test_run_compiles_the_new_text_and_then_every_dispatcher_has_it(axpy, target, tmp_path, file):
    variant, x = FromFiles(tmp_path / "site-packages"), on_target(numbers(), target)
    add, other = axpy(target, variant), axpy(target, variant)
    assert add.run(x).check.passed and np.array_equal(to_host(other(x)), numbers())
    variant.double(file)
    assert np.array_equal(to_host(other(x)), numbers())  # An installed package is not watched.
    with pytest.raises(MismatchError):
        add.run(x)
    assert np.array_equal(to_host(other(x)), 2 * numbers())


@pytest.mark.parametrize("aged", [False, True])
def test_the_hot_path_follows_a_plugin_under_development(axpy, tmp_path, monkeypatch, aged):
    variant = FromFiles(tmp_path)
    add = axpy(EMU, variant)
    if aged:
        monkeypatch.setattr(loaded, "_COARSEST_TIMESTAMP_NS", 0)
    assert np.array_equal(add(numbers()), numbers())
    if aged:
        with monkeypatch.context() as patch:
            patch.setattr(Kernel, "source", None)
            add(numbers()), add(numbers(7))
        (tmp_path / "factor.h").write_text("constexpr float kFactor = 1; ")
    variant.double()
    assert np.array_equal(add(numbers()), 2 * numbers())
    (tmp_path / "factor.h").write_text("no_such_name")
    for _ in range(2):
        with pytest.raises(CompileError, match="no_such_name"):
            add(numbers())


def test_run_asks_the_variant_again(axpy, tmp_path):
    add = axpy(EMU, variant := FromFiles(tmp_path))
    add.run(numbers())
    variant.headers["factor.h"] = "constexpr float kFactor = 2;"
    with pytest.raises(MismatchError):
        add.run(numbers())


def test_a_kernel_that_counts_on_what_scratch_memory_held_fails(axpy, remote, monkeypatch):
    """As where an allocator hands out the zeros of fresh pages."""

    def zeros(nbytes, stream):
        memory = np.zeros(nbytes + 256, np.uint8)
        return SimpleNamespace(memory=memory, ptr=memory.ctypes.data + -memory.ctypes.data % 256)

    monkeypatch.setattr(remote, "allocate", zeros)
    add = axpy("remote", AddsScratch())
    assert np.array_equal(add(numbers()), numbers())
    with pytest.raises(MismatchError):
        add.run(numbers())


def test_scratch_memory_is_poisoned_on_a_gpu(axpy, gpu_torch):
    x = gpu_torch.ones(6, 10, device="cuda")
    with pytest.raises(MismatchError) as caught:
        axpy(None, AddsScratch()).run(x)
    assert caught.value.result.output.isnan().all()


def test_a_kernels_file_as_editors_save_it(axpy, tmp_path):
    assert axpy(EMU, FromFiles(tmp_path, "utf-8-sig")).run(numbers()).check.passed
    with pytest.raises(CompileError, match=r"axpy\.cpp as UTF-8"):
        axpy(EMU, FromFiles(tmp_path, "utf-16")).run(numbers())


def test_an_operand_that_changes_or_only_compares_equal(axpy, monkeypatch):
    class Setting:
        value = 2.0

    def problem(op, config, arguments):
        scale = arguments["scale"]
        return arguments["x"], scale[0] if isinstance(scale, tuple) else scale.value, None

    monkeypatch.setattr(Axpy, "problem", problem)
    add, x, setting = axpy(EMU), np.ones((1, 1), np.float32), Setting()
    for setting.value in (2.0, 3.0):
        assert add(x, scale=setting).item() == setting.value
    assert [np.signbit(add(x, scale=(zero,))).item() for zero in (0.0, -0.0)] == [False, True]
