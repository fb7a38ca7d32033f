"""Files as people write and save them, and the loop of editing one."""

import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from dispatcher_cuda.nvrtc import Nvrtc
from dispatcher_emu import SanitizerError

from dispatcher import CompileError, InputError, MismatchError
from dispatcher.plugin import compile_cached, get_architecture
from tests.authoring.helpers import X, probe, targets

PROGRAM = Path(__file__).with_name("program")
COPY = "__global__ void probe(const float* x, float* out, int n) { out[threadIdx.x] = x[threadIdx.x]; }"
SM_80 = get_architecture("sm_80")


def squares(folder, target="emu"):
    return probe(
        folder / "src" / "norms.cu",
        target,
        "(n)->(blocks)",
        lambda x: np.add.reduceat(x.clip(-1, 8) ** 2, np.arange(0, len(x), 128)),
        function="demo::squares<128>",
        arguments="x, out, n",
        out_sizes={"blocks": lambda n: -(-n // 128)},
        grid=lambda blocks: blocks,
    )


def unit(made):
    return made.kernels(SM_80)[0].source(SM_80)


@pytest.mark.one_in(2)
@targets("emu", "isa:gfx1100")
def test_a_whole_program_runs_with_its_host_code_in_place(target):
    assert squares(PROGRAM, target).run(np.linspace(-3, 9, 300, dtype=np.float32)).check.compared == 3


def test_nvrtc_takes_it_too():
    assert compile_cached(Nvrtc(SM_80), unit(squares(PROGRAM))).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("  ", "\xa0 ").encode(),
    ],
)
def test_the_way_of_saving_changes_nothing(tmp_path, save):
    folder = shutil.copytree(PROGRAM, tmp_path / "my program")
    for path in folder.glob("*/*"):
        path.write_bytes(save(path.read_text()))
    assert unit(squares(folder)) == unit(squares(PROGRAM))


def test_an_edit_is_used_by_the_next_call_and_a_pickle_keeps_its_files(tmp_path):
    (tmp_path / "cuda").mkdir()
    source, header = tmp_path / "my kernel.cu", tmp_path / "cuda" / "math.h"
    source.write_text('#include "cuda/math.h"\n' + COPY.replace("= x", "= kOne * x"))
    header.write_bytes("const float kOne = 1;  // Größe".encode("cp1252"))
    made = probe(source)
    assert made.run(X).check
    before = pickle.dumps(made.config.definition.source)
    header.write_text("const float kOne = 2;")
    np.testing.assert_array_equal(made(X), 2 * X)
    with pytest.raises(MismatchError, match="probe by source"):
        made.run(X)
    source.write_text("\n\n" + COPY.replace("x[threadIdx.x]", "x[threadIdx.x + 1]"))
    with pytest.raises(SanitizerError, match=r"my kernel.cu:3: __global__"):
        made.run(X)
    source.unlink()
    assert "kOne = 1" in "".join(pickle.loads(before).read().code.files.values())
    with pytest.raises(InputError, match=r"cannot read the source .*my kernel.cu"):
        made(X)


@pytest.mark.parametrize("opening", ['"""\\', 'r"""', 'textwrap.dedent("""\\', 'f"""'])
def test_text_in_a_python_file_keeps_its_lines_there(tmp_path, opening):
    body = """
        #define TWICE(x) \\
            (2 * (x))
        __global__ void twice(const float* x, float* out, int n) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) out[i] = TWICE(x[j]);
        }"""
    body = body.replace("{", "{{").replace("}", "}}") if opening[0] == "f" else body
    (tmp_path / "mine.py").write_text(
        "import textwrap\nfrom dispatcher import kernel\n\n"
        f'SOURCE = ({opening}{body}"""){")" * ("(" in opening)}\n'
        '@kernel(SOURCE, signature="(n)->(n)", threads=128, grid=1)\ndef twice(x): return 2 * x'
    )
    files = unit(runpy.run_path(str(tmp_path / "mine.py"))["twice"]).headers
    assert "x[j]" in files["mine.py"].split("\n")[9 - 1]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (
            COPY.replace("probe", "probe2"),
            "probe.cu has no __global__ function 'probe'; did you mean 'probe2'",
        ),
        (COPY.replace("__global__", ""), "probe.cu has no __global__ function 'probe'"),
        ("probe.cu", r"write Path\('probe.cu'\)"),
        ("__device__ int g(int);" + COPY.replace("= x", "= g(1) * x"), "probe.cu:1: g is declared here"),
        (Path("lost.cu"), "cannot read the source .*lost.cu"),
        ("\n__constant__ float w[9];\n" + COPY.replace("= x", "= w[0] * x"), "probe.cu:2: this __constant__"),
    ],
)
def test_a_wrong_source_is_told_at_once(source, problem):
    with pytest.raises(InputError, match=problem):
        probe(source)


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (COPY.replace("; }", "\n}"), r"[12]"),
        ("\n" + COPY[:-1], "2"),
        ("float host(float x) { return x; }\n" + COPY.replace("= x[threadIdx.x]", "= host(1)"), "2"),
        ("#include <mma.h>\n\n" + COPY.replace("{", "{ nvcuda::wmma::fill_fragment();"), "3"),
    ],
)
def test_a_compile_error_has_the_line_and_nothing_of_the_wrapper(source, line):
    with pytest.raises(CompileError, match=rf"probe\.cu:{line}:") as caught:
        probe(source)(X)
    assert "entry.cpp" not in str(caught.value) and not isinstance(caught.value, InputError)


def test_nvrtcs_refusal_of_a_call_is_one_sentence():
    (kernel,) = probe(COPY).kernels(SM_80, X.astype(np.float64))
    with pytest.raises(CompileError) as caught:
        Nvrtc(SM_80).compile(kernel.source(SM_80))
    assert str(kernel.explained(caught.value)).startswith("probe: x has dtype float64, but parameter 1")


def test_a_macro_may_make_the_kernel():
    source = """#define UNARY(name, f) __global__ void pro##name(const float* x, float* out, int n) { \\
        out[threadIdx.x] = f(x[threadIdx.x]); }
    __device__ float same(float x) { return x; }
    UNARY(be, same)
    int main() { probe<<<1, 1>>>(0, 0, 0); }"""
    np.testing.assert_array_equal(probe(source)(X), X)


def test_a_file_may_have_the_name_of_one_of_ours(tmp_path):
    path = tmp_path / "half.h"
    path.write_text("__global__ void probe(const float* x, float* out, int n) { out[threadIdx.x] = 1; }")
    np.testing.assert_array_equal(probe(path)(X), np.ones(128))


def test_headers_of_one_name_resolve_as_a_compiler_finds_them(tmp_path):
    files = {
        "util.h": "const float kParent = 1;",
        "more.h": "const float kMore = 0;",
        "child/util.h": "const float kChild = 2;",
        "child/both.h": '#include "../util.h"\n#include "util.h"\n#include "more.h"',
        "other/more.h": "const float kMore = 4;",
        "probe.cu": '#include "child/both.h"\n' + COPY.replace("= x", "= kParent + kChild + kMore + x"),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    made = probe(tmp_path / "probe.cu", include_dirs=tmp_path / "other")
    np.testing.assert_array_equal(made(X), X + 7)
    assert compile_cached(Nvrtc(SM_80), unit(made))
