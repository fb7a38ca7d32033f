"""The call of a user's function, whose types the compiler checks."""

import numpy as np
import pytest
from dispatcher_emu import SanitizerError
from dispatcher_emu.toolchain import find_toolchain

from dispatcher import InputError, LaunchError, MismatchError
from dispatcher.core.call.request import Tensors
from tests.authoring.helpers import X, probe, targets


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
    with pytest.raises(InputError, match="a is 256, which does not fit its parameter's type, uint8"):
        scale(256, X)


@pytest.mark.parametrize(
    ("parameters", "a", "problem"),
    [
        ("float a, const int* x, float* out, int n", 2, "x has dtype float32, but parameter 2 points to no"),
        ("int a, const float* x, float* out, int n", 2.5, "a is a float that does not fit"),
        ("int a, const float* x, float* out, int n", 2**31, "a is an integer that does not fit"),
        ("size_t a, const float* x, float* out, int n", -1, "a is a negative integer that does not fit"),
        ("float a, const float* x, float* out", 2, r"called with \(a, x, out, n\)"),
    ],
)
def test_a_wrong_parameter_is_an_error(parameters, a, problem):
    with pytest.raises(InputError, match=f"probe.*{problem}.*\n  probe.cu:2: __global__ void probe"):
        scaling(parameters)(a, X)


def test_constants_reach_the_preprocessor_and_are_never_overridden():
    parameters, constants = "float a, const T* x, T* out, int n", {"SCALE": 3, "N": 2, "T": X.dtype}
    default = "#ifndef SCALE\n#define SCALE 1\n#endif"
    scale = scaling(parameters, top=default, factor="SCALE * N", constants=constants)
    np.testing.assert_array_equal(scale(0, X), 6 * X)
    with pytest.raises(InputError, match="constants= gives SCALE, but the source defines it otherwise"):
        scaling(parameters, top="#define SCALE 1", constants=constants)(0, X)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ((2.0,), "x is missing; probe expects a, x"),
        ((2.0, X, X), "probe got 3 arguments; expected at most 2: a, x"),
        ((2.0, X.reshape(2, -1)), r"x has shape \(2, 64\); expected \[n\]"),
        ((2.0, [1.0]), r"x is list \[1.0\]; expected a tensor"),
        ((X, X), "a is a float32 tensor of shape .*; expected a number"),
        ((1e39, X), r"a is 1e\+39, which does not fit its parameter's type, float32"),
        ((2**64, X), "expected an integer of at most 64 bits"),
    ],
)
def test_a_wrong_call_is_an_error(arguments, problem):
    with pytest.raises(InputError, match=problem):
        scaling("float a, const float* x, float* out, int n")(*arguments)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"signature": "n->n"}, "signature is 'n->n'"),
        ({"signature": "(n),(n)->(n)"}, "probe has 1 parameters; its signature has 2"),
        ({"signature": "(n)->(m)"}, "no input gives the size m"),
        ({"grid": lambda m: m}, "the function for grid takes 'm'"),
        ({"grid": lambda n: n / 128}, "grid is 1.0; expected one to three integers"),
        ({"threads": (64, 32)}, "expected 1 to 1024 in all"),
        ({"arguments": ("x", "n")}, "arguments lacks out"),
        ({"arguments": ("x", "out", "m")}, "arguments has 'm'"),
        ({"out_dtype": float}, "expected a dtype such as np.float32"),
        ({"constants": {"A; int b": 1}}, r"expected a C\+\+ name"),
        ({"out_sizes": {'m"': 1}}, r"expected a C\+\+ name"),
        ({"constants": ["A"]}, "constants is .*; expected a dict"),
        ({"zero_outputs": "no"}, "expected True or False"),
        ({"sample_sizes": 3}, "sample_sizes is 3"),
        ({"grid": lambda n: n // 0}, r"test_arguments.py:\d+: the function for grid raised ZeroDivision"),
        ({"function": "probe(); //"}, "function is"),
        ({"in_place": "y"}, "in_place has 'y'"),
        ({"sample_sizes": {"m": 1}}, "probe has no size 'm'"),
    ],
)
def test_a_wrong_option_is_an_error(options, problem):
    with pytest.raises(InputError, match=problem):
        probe("__global__ void probe(const float* x, float* out, int n) {}", **options).explain(X)


@targets("emu")
def test_a_new_number_plans_nothing_unless_its_kind_changes(target, monkeypatch):
    scale = scaling("long a, const float* x, float* out, int n", target)
    np.testing.assert_array_equal(scale(2, X), 2 * X)
    with monkeypatch.context() as patch:
        patch.setattr("dispatcher.authoring.variant.Source.plan", None)
        np.testing.assert_array_equal(scale(np.int64(3), X), 3 * X)
    np.testing.assert_array_equal(scale(True, X), X)
    np.testing.assert_array_equal(scale(2**40, X), 2.0**40 * X)
    with pytest.raises(InputError, match="a is a float that does not fit"):
        scale(2.5, X)


@targets("emu")
def test_views_and_a_kernel_that_works_in_place(target):
    source = "__global__ void probe(int n, const float* x, float* y) { y[threadIdx.x] += x[threadIdx.x]; }"
    add = probe(source, target, "(n),(n)->(n)", lambda x, y: x + y, arguments="n x y", in_place="y")
    y = np.ones(256, np.float32)
    assert add.run(X[::-1], y[::2]).check
    np.testing.assert_array_equal(y.reshape(-1, 2).T, [X[::-1] + 1, np.ones(128)])


def one_line(body, kind="float", top="", **options):
    head = f"__global__ void probe(const float* x, {kind}* out, int n)"
    return probe(f"{top}\n{head} {{ int i = threadIdx.x; {body}; }}", **options)


@pytest.mark.parametrize(
    ("body", "dtype"), [("atomicMax(out + i, i)", "int32"), ("out[i] = fmaxf(out[i], x[i])", "float32")]
)
def test_a_kernel_cannot_pass_by_what_its_output_held(body, dtype):
    with pytest.raises(SanitizerError, match=r"(?s)of the output out, .*zero_outputs=True.*probe\.cu:2"):
        one_line(body, dtype[:-2], out_dtype=dtype).run(X)
    assert one_line(body, dtype[:-2], out_dtype=dtype, zero_outputs=True).run(X).check


def test_a_kernel_may_read_what_it_has_written():
    assert one_line("out[i] = -1; atomicAdd(out + i, i + 1)", "int", out_dtype="int32").run(X).check


def test_an_unwritten_bool_is_not_true():
    with pytest.raises(MismatchError, match="unwritten"):
        one_line("if (!i) out[i] = false", "bool", out_dtype=bool, reference=lambda x: x > 0).run(X)


def test_a_kernel_cannot_pass_by_what_a_register_held():
    with pytest.raises(SanitizerError, match=r"no value to return\n  at probe\.cu:1"):
        one_line("out[i] = same(x[i])", top="__device__ float same(float x) { x * 1; }").run(X)
    if " 11." not in find_toolchain().name:
        with pytest.raises(MismatchError):
            one_line("float sum; sum += x[i]; out[i] = sum").run(X)


@targets("emu")
def test_a_kernel_with_a_right_output_may_not_change_its_input(target):
    x = X.copy()
    with pytest.raises(LaunchError, match=r"probe overwrites its input x; .* in_place"):
        one_line("out[i] = x[i]; if (i == 5) ((float*)x)[i] = 0", target=target).run(x)
    np.testing.assert_array_equal(x, X)


@targets("emu")
@pytest.mark.parametrize(
    ("kind", "dtype", "value", "spelt"),
    [("float", "float32", np.nan, "__int_as_float(-1)"), ("unsigned char", "uint8", 255, "255")],
)
def test_an_element_must_be_written_though_its_poison_would_be_right(target, kind, dtype, value, spelt):
    body = f"if (x[i] >= 0) out[i] = x[i]; else if (x[i] == -1) out[i] = {spelt}"
    made = one_line(body, kind, target=target, out_dtype=dtype, reference=lambda x: np.where(x < 0, value, x))
    assert made.run(X - 1).check
    with pytest.raises(LaunchError, match=r"2 of 128 elements of out unwritten; the first is out\[0\]"):
        made.run(X - 3)


def test_a_passing_run_fetches_its_output_once(monkeypatch):
    fetched, on_host = [], Tensors.on_host
    monkeypatch.setattr(Tensors, "on_host", lambda self, name: fetched.append(name) or on_host(self, name))
    scaling("float a, const float* x, float* out, int n").run(2.0, X)
    assert fetched.count("out") == 1


def test_a_view_does_not_hide_an_unwritten_element():
    made = one_line("if (i) out[i] = i - 1", "int", out_dtype="int32", reference=lambda x: x - 1)
    with pytest.raises(LaunchError, match="leaves 1 of 128"):
        made.run(X, out=np.zeros(256, np.int32)[::2])


def test_an_exchange_may_be_the_first_write():
    body = "atomicExch(&one, 1); atomicExch(out + i, i - 1); __syncthreads(); out[i] += one"
    assert one_line(f"__shared__ int one; {body}", "int", out_dtype="int32").run(X).check
    with pytest.raises(SanitizerError, match="race"):
        one_line("atomicExch(out + i, x[i]); if (i) out[i] = out[i - 1] + 1").run(X)


@targets("emu")
def test_several_outputs_and_an_input_called_seed(target):
    source = """__global__ void probe(const int* x, int seed, long* mixed, float* total, int N) {
      mixed[threadIdx.x] = (long(x[threadIdx.x]) << 55) + seed;
      atomicAdd(total, x[threadIdx.x]);
    }"""
    options = {"out_dtype": ("int64", np.float32), "zero_outputs": True, "sample_sizes": {"N": 128}}
    mix = probe(source, target, "(N),()->(N),()", lambda x, seed: ((x << 55) + seed, x.sum()), **options)
    inputs = mix.op.sample_inputs(mix.config, np.random.default_rng(0), n=128)
    _, total = mix.run(**inputs).output
    assert total.shape == () and total == inputs["x"].sum()
