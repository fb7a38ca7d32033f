"""The call of a user's function, whose types the compiler checks."""

import numpy as np
import pytest

from dispatcher import CompileError, LaunchError
from tests.kernel_src.cuda.conftest import targets
from tests.kernel_src.cuda.helpers import probe

X = np.arange(128, dtype=np.float32)


def scaling(parameters, target="emu", top="", factor="a", **options):
    body = f"out[threadIdx.x] = float({factor}) * float(x[threadIdx.x]);"
    source = f"{top}\n__global__ void probe({parameters}) {{ {body} }}"
    return probe(source, target, "(),(n)->(n)", lambda a, x: a * x, **options)


@targets("emu")
def test_a_number_takes_the_type_that_the_tensors_deduce(target):
    scale = scaling("T a, const T* x, T* out, size_t n", target, "template <class T, int kUnused = 4> static")
    np.testing.assert_array_equal(scale(0.5, X.astype(np.float16)), X / 2)


def test_a_vector_of_the_elements_and_a_narrow_integer():
    source = """__global__ void probe(unsigned char a, const float4* x, kd::f32* out, long n) {
      if (threadIdx.x < n / 4) out[threadIdx.x] = a * x[threadIdx.x].y;
    }"""
    scale = probe(source, "emu", "(),(n)->(32)", lambda a, x: None)
    np.testing.assert_array_equal(scale(255, X), 255 * X[1::4])
    with pytest.raises(LaunchError, match="a is an integer that does not fit its parameter of probe"):
        scale(256, X)


@pytest.mark.parametrize(
    ("parameters", "a", "problem"),
    [
        ("float a, const int* x, float* out, int n", 2, "x is a float32 tensor, but its parameter of probe"),
        ("int a, const float* x, float* out, int n", 2.5, "a is a float that does not fit"),
        ("int a, const float* x, float* out, int n", 2**31, "a is an integer that does not fit"),
        ("size_t a, const float* x, float* out, int n", -1, "a is a negative integer that does not fit"),
        ("float a, const float* x, float* out", 2, r"@kernel passes: a, x, out, n(.|\n)*probe.cu:2"),
    ],
)
def test_a_wrong_parameter_is_an_error(parameters, a, problem):
    with pytest.raises(CompileError, match=problem):
        scaling(parameters)(a, X)


def test_constants_reach_the_preprocessor_and_are_never_overridden():
    parameters, constants = "float a, const T* x, T* out, int n", {"SCALE": 3, "N": 2, "T": X.dtype}
    default = "#ifndef SCALE\n#define SCALE 1\n#endif"
    scale = scaling(parameters, top=default, factor="SCALE * N", constants=constants)
    np.testing.assert_array_equal(scale(0, X), 6 * X)
    with pytest.raises(CompileError, match=r"constants= gives SCALE, but probe\.cu defines it otherwise"):
        scaling(parameters, top="#define SCALE 1", constants=constants)(0, X)
