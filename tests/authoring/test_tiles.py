"""The public face of the tile layer, as docs/tiles.md has it."""

import runpy

import numpy as np
import pytest
from dispatcher_emu import SanitizerError

from dispatcher import CompileError, InputError, MismatchError, setup_dispatcher
from dispatcher.plugin import DATA_TYPES, get_architecture
from tests.authoring.helpers import EXAMPLES, on, probe, targets
from tests.backends.hip.toolchains import FIVE
from tests.support import compile_cleanly, on_target, planted, shifted

BF16 = DATA_TYPES["bf16"]
GEMM = runpy.run_path(str(EXAMPLES / "gemm.py"))["gemm"]
KERNEL = """#include "tile/tile.h"
using namespace kd;
template <class T, class Out>
__global__ void probe(InputMatrix<T> a, InputMatrix<T> b, OutputMatrix<Out> c) {
%s
}"""
PRODUCT = """
  BlockSums<64, 32> sums;
  pipeline(ceil_div(a.columns, 16), [&](int, auto x, auto y) { multiply_add(sums, x, y); },
           [&](int s) { return a.template tile<64, 16>(0, s); },
           [&](int s) { return b.template tile<16, 32>(s, 0); });
  c.store(sums, 0, 0);"""


def sweep(*values):
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]


def draw(*shapes, dtype=BF16):
    rng = np.random.default_rng(0)
    return [(8 * rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def tiled(body, target, signature="(m,k),(k,n)->(m,n)", reference=lambda a, b: a @ b, **options):
    names = {"arguments": ("a", "b", "out"), "tiled": ("a", "b", "out")}
    return probe(KERNEL % body, target, signature, reference, **names | options)


@targets("emu:sm_90", "emu:sm_86", "isa:gfx942", *sweep("emu:sm_80", *(f"emu:{name}" for name in FIVE)))
def test_the_example_at_every_edge(target):
    gemm = on(target, GEMM)
    for m, n, k in [(130, 263, 330), (1, 8, 1), (5, 3, 0)]:
        assert gemm.run(*draw((m, k), (n, k))).check.coverage == 1


@targets("emu:sm_90")
def test_aligned_views_are_read_in_place_and_others_are_copied(target):
    gemm, (a, b) = on(target, GEMM), draw((20, 80), (9, 80))
    for view, copies in [
        (a[::2], False),
        (np.broadcast_to(a[:1], (3, 80)), False),
        (a[::-1], True),
        (shifted(a), True),
    ]:
        inputs = [on_target(each[:, :70], target) for each in (view, b)]
        assert gemm.run(*inputs).check.passed
        assert (gemm.explain(*inputs).scratch_bytes > 0) == copies


def test_every_tile_of_a_last_band_has_its_block(gpu_target):
    assert on(gpu_target, GEMM).run(*draw((19 * 128 + 5, 1000), (520, 1000))).check.coverage == 1


@pytest.mark.parametrize("name", ["sm_90", *sweep("sm_80", "sm_86", "sm_100", "sm_120", *FIVE)])
def test_the_example_stays_in_registers_and_uses_the_matrix_unit(name):
    arch, (a, b) = get_architecture(name), draw((8, 8), (8, 8))
    (kernel,) = GEMM.kernels(arch, a=a, b=b)
    assembly = compile_cleanly(kernel, arch).assembly
    wanted = ("wgmma.mma_async", "cp.async.bulk.tensor") if name == "sm_90" else (arch.matrix,)
    assert all(instruction in assembly for instruction in wanted)


@targets("emu:sm_90", "emu:gfx1100")
def test_a_transposed_left_operand_and_a_second_product_after_a_softmax(target):
    body = """
      BlockSums<64, 48> scores;
      BlockSums<64, 80> out;
      pipeline(3, [&](int, auto x, auto y) { multiply_add(scores, transposed(x), y); },
               [&](int s) { return a.template tile<32, 64>(s - 1, 0); },
               [&](int s) { return b.template tile<32, 48>(s - 1, 0); });
      scores.map([](float x, int row, int column) { return column <= row ? x / 512 : -infinity(); });
      const auto itself = [](float x) { return x; };
      scores.reduce_rows(itself, [](float x, float y) { return fmaxf(x, y); },
                         [](float x, float maximum) { return expf(x - maximum); });
      scores.reduce_rows(itself, [](float x, float y) { return x + y; },
                         [](float x, float sum) { return x / sum; });
      pipeline(1, [&](int, auto y) { multiply_add(out, convert<T>(scores), y); },
               [&](int) { return b.template tile<48, 80>(0, 0); });
      c.store(out, 0, 0), c.store(out, -1, 0), c.store(out, 0, -1);"""

    def reference(a, b):
        weights = np.tril(np.exp(a.T @ b[:, :48] / 512))
        return weights / weights.sum(1, keepdims=True) @ b[:48]

    made = tiled(body, target, "(k,m),(k,n)->(m,n)", reference, bound=lambda a, b: np.full((60, 72), 0.03))
    a, b = (each.astype(np.float16) for each in draw((50, 60), (50, 72)))
    assert made.run(a, b).check.passed


@targets("emu:sm_90", *sweep("isa:gfx90a"))
@pytest.mark.parametrize(("dtype", "terms"), [(np.float32, "3 terms"), (np.int8, "1 term")])
def test_a_type_with_no_instruction_keeps_its_accuracy_and_explain_says_how(target, dtype, terms):
    made, inputs = tiled(PRODUCT, target, out_dtype=np.float32), draw((50, 150), (150, 29), dtype=dtype)
    a, b = (each.astype(float) for each in inputs)
    assert (np.abs(made.run(*inputs).output - a @ b) <= 2**-21 * np.abs(a) @ np.abs(b)).all()
    assert f"in bfloat16, {terms} for each" in made.explain(*inputs)


@pytest.mark.parametrize(
    ("target", "file", "old", "new"),
    [
        ("emu:sm_90", "tile/pipeline.h", "ring.await_full(step);", ""),
        ("emu:sm_80", "tile/pipeline.h", "wait_copies<kStages - 2>", "wait_copies<kStages - 1>"),
    ],
)
def test_a_missing_wait_would_show(target, file, old, new):
    made = setup_dispatcher(tiled(PRODUCT, target).config, target, planted("kernel/source", file, old, new))
    with pytest.raises((SanitizerError, MismatchError)):
        made.run(*draw((64, 160), (160, 32)))


@pytest.mark.parametrize(
    ("old", "new", "options", "sentence"),
    [
        ("", "", {"threads": 256}, "two threads for each row"),
        ("", "", {"shared_bytes": 4096}, "do not fit in shared memory"),
        ("", "", {"out_dtype": np.int32}, "stored as f16, bf16 or float"),
        ("<64, 16>", "<64, 24>", {}, "sides are multiples of 16"),
        ("<64, 16>", "<128, 16>", {}, "the rows of the left operand"),
        ("x, y)", "x, transposed(y))", {}, "as many columns as the right has rows"),
        ("x, y)", "x, convert<T>(sums))", {}, "must be in shared memory"),
        ("x, y)", "sums, y)", {}, "convert"),
        ("x, y)", "a.template tile<64, 16>(0, 0), y)", {}, "pipeline"),
    ],
)
def test_a_wrong_use_gets_a_sentence(old, new, options, sentence):
    with pytest.raises(CompileError, match=f"static.assert.*{sentence}"):
        tiled(PRODUCT.replace(old, new), "emu:sm_80", **options)(*draw((8, 8), (8, 8)))


def test_wrong_arguments_are_named():
    with pytest.raises(InputError, match=r"a is a kd::InputMatrix<kd::f16>, but parameter 1 is not"):
        on("emu", GEMM)(*draw((8, 8), (8, 8), dtype=np.float16))
    for names, message in [((), "tiled= must name"), (("a", "c"), "tiled has 'c'"), (("a", "b"), "two axes")]:
        with pytest.raises(InputError, match=message):
            tiled(PRODUCT, "emu", "(m,k),(k)->(m,k)", tiled=names)
    with pytest.raises(InputError):
        tiled(PRODUCT, "emu", tiled=("a", "b"))(*draw((8, 8), (8, 8)))
