"""The kernels in examples/kernels, as they are and with the faults of a port planted in them."""

# ruff: noqa: E501

import itertools
import re
import runpy

import numpy as np
import pytest
from dispatcher_emu import SanitizerError

from dispatcher import MismatchError
from dispatcher.core.plugins.targets import get_device
from tests.authoring.helpers import ARCHITECTURES, EXAMPLES, on, probe
from tests.backends.hip.toolchains import FIVE
from tests.conftest import GPU

NAMES = ["transpose", "reduction", "histogram", "scan", "matmul", "stencil", "layernorm", "rope", "gemv", "softmax", "bias_gelu"]  # fmt: skip
SWEEP = [(name, f"isa:{arch}") for name in NAMES for arch in ARCHITECTURES]
USUAL = [
    *((name, "emu:sm_80" if name == "reduction" else "emu:gfx942") for name in NAMES),
    *((name, f"isa:{arch}") for name, arch in zip(NAMES, itertools.cycle(FIVE))),
    *(pytest.param(name, *GPU.values, marks=GPU.marks) for name in NAMES),
]


def run(path, target):
    made = on(target, runpy.run_path(str(path))[path.stem])
    return made.run(**made.op.sample_inputs(made.config, np.random.default_rng(0)))


def line_of(path, text):
    (number,) = (number for number, line in enumerate(path.read_text().split("\n"), 1) if text in line)
    return f"{path.name}:{number}"


@pytest.mark.parametrize(("name", "target"), SWEEP or USUAL)
def test_it_runs_unchanged(name, target):
    path = EXAMPLES / f"{name}.py"
    if name == "reduction" and get_device(target).arch.wave_size == 64:
        with pytest.raises(MismatchError, match=f"64 lanes; .*\n  {line_of(path, 'offset = 16')}"):
            run(path, target)
    else:
        assert run(path, target).check.coverage == 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("layernorm", "block_sum(squares) / cols", "block_sum(squares) / (cols - 1)"),
        ("transpose", "= tile[threadIdx.x][threadIdx.y + j]", "= half(tile[threadIdx.x][threadIdx.y + j])"),
        ("reduction", "i < n;", "i < n - 1;"),
        ("histogram", "i < size;", "i < size - 1;"),
        ("rope", "2.0f * i / head_dim", "2.0f * i / (head_dim - 1)"),
        ("scan", "temp[size - 1] = 0;", "temp[size - 1] = 0.01;"),
        ("matmul", "acc += As[ty][k] *", "acc += float(half(As[ty][k])) *"),
        ("stencil", "6.0f *", "6.0001f *"),
        ("softmax", "i < cols; i += blockDim.x) sum", "i < cols - 1; i += blockDim.x) sum"),
        ("gemv", "k < K / 16;", "k < K / 32 * 2;"),
        ("bias_gelu", "0.044715f * x * x", "0.044715f * x"),
    ],
)
def test_the_bound_rejects_a_small_fault(tmp_path, name, old, new):
    path, text = tmp_path / f"{name}.py", (EXAMPLES / f"{name}.py").read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    with pytest.raises(MismatchError, match="failed"):
        run(path, "emu:sm_80")


@pytest.mark.parametrize(
    ("name", "old", "new", "kind", "line", "words"),
    [
        ("reduction", "", "", "wave-size", "__shfl_down_sync", "assumes 32 lanes"),
        ("gemv", "0xffffffff", "0x7fffffff", "divergence", "__shfl_down_sync", "not in the mask 0x7fffffff"),
        ("layernorm", "  __syncthreads();\n  return", "  return", "race", "return total", "thread 0 writes"),
        ("softmax", "s];\n    __syncthreads();", "s];\n    if (s > 32) __syncthreads();", "race", "sdata[tid] +=", "no wave or block barrier"),
        ("histogram", "atomicAdd(&local[buffer[i]], 1)", "local[buffer[i]]++", "race", "local[buffer", "of local"),
        ("matmul", "As[ty][k] *", "(&As[ty][1])[k] *", "out-of-bounds", "acc +=", "1024 of As, which has 1024"),
        ("transpose", "x < width && ", "", "out-of-bounds", "= idata", "of x, which has 44400"),
    ],
)  # fmt: skip
def test_a_fault_is_reported_with_its_line(tmp_path, name, old, new, kind, line, words):
    path, text = tmp_path / f"{name}.py", (EXAMPLES / f"{name}.py").read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    with pytest.raises(SanitizerError, match=re.escape(words)) as caught:
        run(path, "emu:gfx942")
    assert (caught.value.kind, str(caught.value.stack[0])) == (kind, line_of(path, line))


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("v = __shfl_sync(0x0000ffff << (t & 16), v, t)", "wave-size", "A mask needs 64 bits"),
        (
            "if (t % 2) v = __shfl_sync(~0ull, v, t); __syncthreads()",
            "divergence",
            "thread 0, which its mask",
        ),
    ],
)
def test_a_mask_must_fit_the_wave_and_be_kept(statement, kind, words):
    source = f"""__global__ void probe(const float* x, float* out, int n) {{
      unsigned t = threadIdx.x; float v = x[t];
      {statement};
      out[t] = v;
    }}"""
    with pytest.raises(SanitizerError, match=words) as caught:
        probe(source, "emu:gfx942").run(np.zeros(128, np.float32))
    assert (caught.value.kind, str(caught.value.stack[0])) == (kind, "probe.cu:3")
