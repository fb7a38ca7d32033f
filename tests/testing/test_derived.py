"""Variants that are derived from built-in ones."""

import pickle

import numpy as np
import pytest

from dispatcher import InputError, MismatchError, UnsupportedError, setup_dispatcher
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import KERNEL_DIR, DerivedVariant
from tests.plugins import install, python

ROPE = {"op": "rope", "data_type": "bf16", "hdim": 64}
FILE, LINE = "rope/rope.cpp", "fma(y, r.cos, x * r.sin)"
TEXT = (KERNEL_DIR / FILE).read_text()
TARGET = "emu:gfx942"


@pytest.fixture
def derive(tmp_path):
    def make(files, op="rope", base="portable", kind=DerivedVariant):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return kind(op, base, tmp_path, "mine")

    return make


def sample(dispatcher):
    return dispatcher.op.sample_inputs(dispatcher.config, np.random.default_rng(0))


def test_its_own_file_runs_and_an_edit_is_picked_up(derive, tmp_path):
    assert LINE in TEXT
    negated = '#include "mine/sign.h"\n' + TEXT.replace(LINE, f"kSign * {LINE}")
    variant = derive({FILE: negated, "mine/sign.h": "constexpr float kSign = -1;", ".rope.cpp.swp": ""})
    usual, mine = setup_dispatcher(ROPE, TARGET), setup_dispatcher(ROPE, TARGET, variant)
    inputs = sample(usual)
    expected = usual(**inputs)[0]
    with pytest.raises(MismatchError, match="by mine"):
        mine.run(**inputs)
    copy = pickle.loads(pickle.dumps(mine))
    np.testing.assert_array_equal(copy(**inputs)[0], expected * np.tile([1, -1], 32))
    assert usual.run(**inputs).check.passed
    (tmp_path / "mine/sign.h").write_text("constexpr float kSign = 1;")
    np.testing.assert_array_equal(mine(**inputs)[0], expected)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("rope.cpp", "did you mean 'rope/rope.cpp'"),
        ("rope/angle.h", "did you mean 'rope/angles.h'"),
        ("rope/angles.h.txt", "did you mean 'rope/angles.h'"),
        ("kernel_src/rope/angles.h", "did you mean 'rope/angles.h'"),
        ("reduce/row.h", "expected one of"),
    ],
)
def test_a_file_that_replaces_nothing_is_an_error(derive, name, hint):
    mine = setup_dispatcher(ROPE, TARGET, derive({FILE: TEXT, name: ""}))
    for use in (mine, mine.run, mine.prepare, mine.explain):
        with pytest.raises(InputError, match=f"{name} replaces nothing.*{hint}"):
            use(**sample(mine))


def test_a_folder_with_no_file_to_use_is_an_error(derive, tmp_path):
    with pytest.raises(InputError, match="holds no C"):
        derive({"README.md": ""})
    with pytest.raises(InputError, match="is no folder"):
        DerivedVariant("rope", "portable", tmp_path / "lost", "mine")


def test_a_file_for_other_sizes_counts_and_a_generated_one_is_replaced(derive):
    config = {"op": "fmha", "score_mod": lambda score, b, h, i, j: 2 * score}
    kernels = setup_dispatcher(config).kernels("gfx942")
    (merge,) = {kernel.file for kernel in kernels if "merge" in kernel.file}
    generated = next(name for kernel in kernels for name in kernel.headers)
    variant = derive({merge: "", generated: "// Mine."}, "fmha", "mfma")
    mine = setup_dispatcher(config, TARGET, variant)
    assert "merge" not in str(mine.explain(**sample(mine), num_splits=1).launches)
    arch = registry().backend("emu").device("gfx942").arch
    assert {kernel.source(arch).headers.get(generated) for kernel in mine.kernels(arch)} - {None} == {
        "// Mine."
    }


def test_once_registered_it_runs_only_when_asked_for_or_ranked_higher(derive, monkeypatch):
    class Preferred(DerivedVariant):
        def rank(self, call, arch):
            return super().rank(call, arch) + 2

    for kind, winner in ((DerivedVariant, "portable"), (Preferred, "mine")):
        monkeypatch.setitem(registry()._variants, "variant rope/mine", derive({FILE: TEXT}, kind=kind))
        assert setup_dispatcher(ROPE, TARGET).explain().variant == winner
        assert f"own files: {FILE}" in setup_dispatcher(ROPE, TARGET, "mine").explain()


def test_an_unknown_base_is_named_and_breaks_no_other_variant(derive, monkeypatch):
    monkeypatch.setitem(registry()._variants, "variant rope/mine", derive({FILE: TEXT}, base="portible"))
    assert setup_dispatcher(ROPE, TARGET).kernels("gfx942")
    with pytest.raises(UnsupportedError, match="no variant 'portible'; did you mean 'portable'"):
        setup_dispatcher(ROPE, TARGET, "mine").prepare()


def test_it_refuses_and_takes_scalars_as_its_base_does(derive):
    variant = derive({"fmha/new.h": ""}, "fmha", "mma")
    assert variant.takes_scalars
    assert "not mma" in setup_dispatcher({"op": "fmha"}, TARGET, variant).explain()


PLUGIN = """
from pathlib import Path
from dispatcher.plugin import DerivedVariant, hookimpl

@hookimpl
def dispatcher_variants():
    return [DerivedVariant("rope", "portable", Path(__file__).parent / "kernels", "mine")]
"""


@pytest.mark.sweep
def test_a_command_selects_an_installed_one(tmp_path):
    (tmp_path / "kernels/rope").mkdir(parents=True)
    (tmp_path / "kernels" / FILE).write_text(TEXT.replace(LINE, f"-{LINE}"))
    command = install(tmp_path, "mine", PLUGIN), "-m", "dispatcher", "validate", "rope_fp16", "-t", TARGET
    assert python(*command).returncode == 0
    done = python(*command, "--variant", "mine")
    assert done.returncode == 1 and "1 failed" in done.stdout, done.stdout + done.stderr
