"""The executor apart from our kernels: AMD's machine code gives the same bits as the host's."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.backends.hip.toolchains import FIVE
from tests.backends.isa.programs import FAMILIES, builtins, random_expressions
from tests.kernel_src.harness import run

COUNT = 2048
HEADER = Path(__file__).with_name("programs.h").read_text()
PROGRAMS = FAMILIES | {"random": random_expressions(0, 100)}
TARGETS = [
    *((arch, "clang") for arch in FIVE),
    *(pytest.param(arch, "hiprtc", marks=pytest.mark.hiprtc) for arch in ("gfx942", "gfx1100")),
]


@cache
def inputs():
    """Three rows of 64-bit words: random bits, ordinary numbers, and each type's edges against each other."""
    rng = np.random.default_rng(0)

    def column(dtype):
        info, bits = np.finfo(dtype), np.dtype(f"u{np.dtype(dtype).itemsize}")
        edges = [
            0,
            0.5,
            1,
            1.5,
            2.5,
            info.max,
            info.tiny,
            info.smallest_subnormal,
            1 / info.tiny,
            np.inf,
            np.nan,
        ]
        small = [1, 2, 31, 32, 127, 128, 255, *(np.iinfo(bits).max // part for part in (1, 2))]
        special = np.concatenate(
            [np.array([*edges, *np.negative(edges)], dtype).view(bits), np.array(small, bits)]
        )
        shape = (3, COUNT // 4 * 8 // bits.itemsize)
        ordinary = (rng.standard_normal(shape) * 20).astype(dtype).view(bits)
        return np.where(rng.random(shape) < 0.5, rng.choice(special, shape), ordinary).view(np.uint64)

    noise = rng.integers(0, 2**64, (3, COUNT // 4), np.uint64)
    return np.concatenate([*map(column, (np.float16, np.float32, np.float64)), noise], axis=1)


def evaluate(target, expressions, uniform=False):
    """With `uniform`, a whole block has the same inputs, and the compiler uses scalar instructions."""
    out = np.zeros((len(expressions), COUNT), np.uint64)
    methods = "".join(
        f"KD_DEVICE u64 f{row}() {{ return bits({text}); }}\n" for row, text in enumerate(expressions)
    )
    top = f"{HEADER}\nnamespace programs {{ struct Program : Variables {{ {methods} }}; }}\n"
    fresh = ", ".join(f"programs::fresh<{int(uniform)}>({name})" for name in "ABC")
    body = f"""
      const int i = {"block_x()" if uniform else "block_x() * kThreads + t"};
      const u64 A = p.words[i], B = p.words[{COUNT} + i], C = p.words[{2 * COUNT} + i];"""
    for row in range(len(expressions)):
        body += f"p.out[{row * COUNT} + i] = programs::Program{{{{{fresh}}}}}.f{row}();\n"
    threads = 1 if uniform else 64
    run(target, body, threads=threads, grid=COUNT // threads, top=top, words=inputs(), out=out)
    return out


@cache
def on_host(expressions):
    return evaluate("emu:gfx942", expressions)


def assert_same_bits(expressions, got, wanted):
    wrong = [
        f"{text} of {[hex(word) for word in inputs()[:, at]]}: {got[row, at]:#x}, not {wanted[row, at]:#x}"
        for row, text in enumerate(expressions)
        for at in np.flatnonzero(got[row] != wanted[row])[:1]
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.one_in(7)
@pytest.mark.parametrize("uniform", [False, True], ids=["vector", "scalar"])
@pytest.mark.parametrize("family", PROGRAMS)
@pytest.mark.parametrize(("arch", "compiler"), TARGETS)
def test_the_gpus_code_gives_the_hosts_bits(isa, arch, compiler, family, uniform):
    expressions = tuple(PROGRAMS[family])
    assert_same_bits(expressions, evaluate(isa(arch, compiler), expressions, uniform), on_host(expressions))


@pytest.mark.parametrize("arch", FIVE)
def test_builtins_give_the_bits_of_plain_code(isa, arch):
    for_gpu, for_host = builtins(arch)
    assert_same_bits(for_gpu, evaluate(isa(arch), for_gpu), on_host(for_host))
