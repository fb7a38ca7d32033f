"""The C++ has layers as the Python does, and each file can be read, and opened in an editor, by itself."""

import re
import subprocess

import pytest
from dispatcher_emu.toolchain import find_toolchain

from dispatcher import CompileError
from dispatcher.support.resources import KERNEL_DIR
from tests.kernel_src.harness import run

# For each folder, the others whose headers it may include.
BELOW = {
    "arch": set(),
    "cuda": {"arch"},
    "tile": {"arch"},
    "formats": {"arch"},
    "fmha/common": {"arch", "tile"},
    "fmha/forward": {"arch", "tile", "fmha/common"},
    "fmha/backward": {"arch", "tile", "fmha/common"},
    "dequantize": {"arch", "formats"},
    "gemv": {"arch", "tile", "formats"},
    "gemv/gemm": {"arch", "tile", "formats", "gemv"},
    "reduce": {"arch"},
    "screen": {"arch"},
    "rope": {"arch"},
    "kv_append": {"arch", "rope"},
    "": {"arch"},
}
FILES = {
    path.relative_to(KERNEL_DIR).as_posix(): path.read_text()
    for path in sorted(KERNEL_DIR.rglob("*"))
    if path.suffix in (".h", ".cpp")
}


def folder_of(name):
    return name.rpartition("/")[0]


def upward_includes(name, text):
    allowed = {folder_of(name), *BELOW[folder_of(name)]}
    return [other for other in re.findall(r'#\s*include\s*"(.+?)"', text) if folder_of(other) not in allowed]


def test_includes_point_downwards():
    assert {name: found for name, text in FILES.items() if (found := upward_includes(name, text))} == {}
    assert upward_includes("tile/x.h", '#include "arch/a.h"\n#include "gemv/b.h"') == ["gemv/b.h"]


@pytest.mark.parametrize("name", [name for name in FILES if folder_of(name) in ("tile", "formats")])
def test_shared_layers_know_no_kernel(name):
    assert not re.findall(r"(?i)\b(Params|fmha|attention|quer(?:y|ies)|kd::gemv|KD_CONSTANT)\b", FILES[name])


@pytest.mark.one_in(4)
@pytest.mark.parametrize("name", [name for name in FILES if folder_of(name) not in ("arch", "cuda")])
def test_a_file_compiles_alone_as_an_editor_would(name, tmp_path):
    flags = (KERNEL_DIR / "compile_flags.txt").read_text().split()
    command = [*find_toolchain().command, *flags, "-c", name, "-o", tmp_path / "alone.o"]
    done = subprocess.run(command, cwd=KERNEL_DIR, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ("struct Params { int a, b, c; };", "a field that the plan does not give"),
        ("struct Params { int b, a; };", "the plan has `a` in another place"),
        ("struct Params { int a; float b; };", "the plan gives `b` another type"),
        ("KD_CONSTANT(kMissing, 1);", "kMissing"),
        ("KD_CONSTANT(kCount, true);", "narrow"),
    ],
)
def test_a_declaration_is_held_against_the_plan(declared, message):
    def declare(text):
        # The probe's kernel stands in the namespace, which its body closes.
        run("emu:sm_80", "}", top=f"namespace own {{ {text}\n", constants={"kCount": 2}, a=1, b=2)

    declare("KD_CONSTANT(kCount, 7); static_assert(kCount == 2); struct Params { int a, b; };")
    with pytest.raises(CompileError, match=message):
        declare(declared)
