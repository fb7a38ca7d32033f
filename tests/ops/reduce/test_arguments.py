"""Configs and arguments: what is taken, and the error for what is not."""

import pickle

import numpy as np
import pytest
from pydantic import ValidationError

from dispatcher import InputError, ReduceConfig, UnsupportedError, fn, setup_dispatcher
from tests.ops.reduce.helpers import gated

TARGET = "emu:gfx942"
X, WEIGHT = np.ones((3, 8), np.float16), np.ones(8, np.float16)


def dispatcher(function, **fields):
    return setup_dispatcher(ReduceConfig(function=function, **fields), TARGET)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": WEIGHT[:7]}, r"weight has shape \(7,\); expected a vector of length 8"),
        ({"weight": X[:, :1]}, r"weight has shape \(3, 1\)"),
        ({"weight": np.ones(1, np.float16)}, "or a scalar"),
        ({"weight": WEIGHT.astype(np.float64)}, "dtype float64; expected float16 or bfloat16 or float32"),
        ({"weight": X.astype(np.float32)}, "weight has dtype float32; expected float16$"),
        ({"weight": [1] * 8}, "weight is list"),
        ({"weight": None}, "weight"),
        ({"x": X.astype(np.float64)}, "x has dtype float64; expected float16"),
        ({"x": 1.0}, "x is float 1.0; expected a tensor"),
        ({"x": np.ones((), np.float16)}, "x has no axes"),
        ({"eps": float("nan")}, "eps is float nan"),
        ({"eps": 1e39}, "range of float32"),
        ({"eps": 10**400}, "range of float32"),
        ({"eps": True}, "eps is bool"),
        ({"eps": "1e-5"}, "eps is str"),
        ({"esp": 1e-5}, "'eps'"),
        ({"out": X[:, 0].copy()}, r"has shape \(3,\)"),
    ],
)
def test_wrong_arguments(changes, message):
    with pytest.raises(InputError, match=message):
        dispatcher("rmsnorm").run(**{"x": X, "weight": WEIGHT} | changes)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("sofmax", "did you mean 'softmax'"),
        ("lambda x: x", "expected one of: softmax"),
        ("os.system", "expected one of: softmax"),
        (["softmax"], "expected a Python function"),
        (lambda x, out: x, "parameter 'out'"),
        (lambda x: np.exp(x), r"(?s)test_arguments.py:\d+.*write fn.exp"),
        (np.exp, "cannot trace exp"),
    ],
)
def test_wrong_functions(function, message):
    with pytest.raises(ValidationError, match=message):
        ReduceConfig(function=function)


def test_what_is_reduced_must_vary_along_the_row():
    scaled = dispatcher(lambda x, w: x / fn.sum(w))
    assert scaled.run(X, WEIGHT).output.tolist() == [[0.125] * 8] * 3
    with pytest.raises(InputError, match=r"test_arguments.py:\d+.*the same along the row"):
        scaled.run(X, 2.0)
    with pytest.raises(InputError, match="the combining function uses a value that varies"):
        dispatcher(lambda x: fn.reduce(x, lambda a, b: a + b + 0 * x, 0)).run(X)


def test_an_argument_may_be_a_scalar_a_vector_or_a_tensor():
    def scaled(x, factor, *, shift=1):
        return fn.sum(x * factor) + shift

    summed = dispatcher(scaled)
    for factor in (2, np.float32(2), 2 * WEIGHT, 2 * X):
        assert summed.run(X, factor).output.tolist() == [17] * 3
    assert summed(X, 2.5, shift=-np.inf).tolist() == [-np.inf] * 3


def test_a_row_beyond_the_limit():
    with pytest.raises(UnsupportedError, match="the limit is 1073741824"):
        dispatcher(lambda x: fn.sum(x))(np.broadcast_to(np.float16(1), 2**30 + 1))


def test_configs_compare_copy_and_travel():
    config = ReduceConfig(function="Log-Softmax", data_type="half")
    assert config == ReduceConfig(function="log_softmax") == pickle.loads(pickle.dumps(config))
    assert ReduceConfig.model_validate_json(config.model_dump_json()) == config
    assert "gated" in ReduceConfig(function=gated).model_dump_json()
    copied = setup_dispatcher(config.model_copy(update={"function": "softmax"}), TARGET)
    assert (copied.run(X).output == 0.125).all()


def test_sample_inputs():
    def function(x, weight, scale: float, eps, power=2):
        return x * weight * scale + eps**power

    reduce = dispatcher(function)
    inputs = reduce.op.sample_inputs(reduce.config, np.random.default_rng(0), rows=2, length=5)
    assert [np.shape(value) for value in inputs.values()] == [(2, 5), (5,), (), (), ()]
    with pytest.raises(InputError, match="did you mean 'length'"):
        reduce.op.sample_inputs(reduce.config, np.random.default_rng(0), lenght=5)


def test_countless_empty_rows_take_no_time():
    """A loop over these rows would never end."""
    x, softmax = np.zeros((2**50, 0), np.float16), dispatcher("softmax")
    assert softmax.run(x, check="full").output.shape == softmax.reference(x).shape == x.shape
    summed = dispatcher(lambda x: fn.sum(x))
    assert summed.verify(np.zeros(40_000_000, np.float16), x[:40_000_000]).mode == "sample"
