"""What cannot be traced gets an error with the user's line and what to write instead."""

import itertools
import math
import re
import time

import numpy as np
import pytest

from dispatcher import InputError, ReduceConfig, fn
from dispatcher.tracing import trace_element_function
from dispatcher.tracing.graph import MAX_OPERATIONS, MAX_REDUCTIONS
from dispatcher.tracing.row import trace_row_function
from dispatcher.tracing.values import FUNCTIONS

TABLE = np.arange(4.0)

OF_A_ROW = [
    (lambda x: x if x > 0 else 0, "fn.where"),
    (lambda x: (x > 0) and (x < 1), "& | ~"),
    (lambda x: max(x, 0), "fn.maximum"),
    (lambda x: np.exp(x), "write fn.exp"),
    (lambda x: x - np.mean(x), "write fn.mean"),
    (lambda x: np.where(x > 0, x, 0), "write fn.where"),
    (lambda x: np.cumsum(x), "np.cumsum cannot be traced"),
    (lambda x: np.float64(2) ** np.sin(x), "np.sin cannot be traced"),
    (lambda x: x.sum(), "write fn.sum"),
    (lambda x: x / x.shape[-1], "write fn.size"),
    (lambda x: x / len(x), "write fn.size"),
    (lambda x: math.exp(x), "dispatcher.fn"),
    (lambda x: sum(x), "fn.sum"),
    (lambda x: x[0], "cannot be indexed"),
    (lambda x: x * TABLE, "captured tensor"),
    (lambda x: TABLE * x, "captured tensor"),
    (lambda x: x + [1, 2], "captured tensor"),  # noqa: RUF005
    (lambda x: fn.maximum(x, TABLE), "captured tensor"),
    (lambda x: x * fn.sum(TABLE), "captured tensor"),
    (lambda x: x + "1", "not a number"),
    (lambda x: x // 2, "take integers"),
    (lambda x: x > 0 & x < 1, "brackets"),
    (lambda x: (x > 0) + (x > 1), "fn.where(condition, 1, 0)"),
    (lambda x: fn.where(x, 1, 0), "write a comparison"),
    (lambda x: fn.sum(x, axis=-1), "unexpected keyword argument 'axis'"),
    (lambda x: x + fn.sum(1.0), "a number is no row"),
    (lambda x: x > 0, "returns a condition"),
    (lambda x: [x, x], "return one value"),
    (lambda x: None, "returns None"),
    (lambda x, *more: x, "name each parameter"),
    (lambda x, w=TABLE: x, "give it a number"),
    (lambda: 1, "0 parameters"),
    (lambda x: fn.reduce(x, lambda a, b: a - b, 0), "combine(b, a)"),
    (lambda x: fn.reduce(x, lambda a, b: a + b * b, 0), "fn.reduce's first argument"),
    (lambda x: fn.reduce(x, lambda a, b: (a + b) / 2, 0), "combine(a, combine(b, c))"),
    (lambda x: fn.reduce(x, lambda a, b: a + b, x), "expected a number"),
    (lambda x: fn.reduce(x, lambda a, b: a + fn.sum(b), 0), "cannot reduce"),
    (lambda x: fn.reduce(x, max, 0), "fn.maximum"),
]
OF_INDICES = [
    (lambda i, j: TABLE[i] > 0, "captured tensor"),
    (lambda i, j: [1, 2][i] > 0, "captured tensor"),
    (lambda i, j: 0 < i < j, "fn.where"),
    (lambda i, j: i // 0 == j, "division by zero"),
    (lambda i, j: 2**-i > j, "2.0 ** h"),
    (lambda i, j: i << j > 0, "fixed count"),
    (lambda i, j: i * 2**70 > 0, "64 bits"),
    (lambda i, j: fn.sum(i) > 0, "no row"),
    (lambda i, j: i - j, "return a condition"),
    (lambda i: i > 0, "it must take (i, j)"),
]


def trace_mask(function):
    return trace_element_function(function, {"i": "int", "j": "int"}, "bool")


@pytest.mark.parametrize(
    ("trace", "function", "advice"),
    [(trace_row_function, *case) for case in OF_A_ROW] + [(trace_mask, *case) for case in OF_INDICES],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_line_and_the_remedy(trace, function, advice):
    with pytest.raises(InputError) as caught:
        trace(function)
    place, _, reason = str(caught.value).partition("`: ")
    assert f"test_refusals.py:{function.__code__.co_firstlineno}, `(lambda" in place
    assert advice in reason


def test_a_graph_has_several_results_and_a_config_takes_eight():
    def moments(x):
        return fn.mean(x), x - fn.mean(x)

    mean, centred = trace_row_function(moments).evaluate({"x": np.array([1.0, 2.0, 6.0])}, depth=3)
    assert (mean[0].tolist(), centred[0].tolist()) == ([3], [-2, -1, 3])
    with pytest.raises(ValueError, match="returns 10 values; the limit is 8"):
        ReduceConfig(function=lambda x: moments(x) * 5)


def test_the_advice_lists_all_of_fn():
    assert sorted(FUNCTIONS.split(", ")) == fn.__all__


def test_the_line_is_the_innermost_of_the_users():
    def relu(value):
        return value if value > 0 else 0

    with pytest.raises(InputError, match=re.escape("`return value if value > 0 else 0`")):
        trace_row_function(lambda x: fn.sum(relu(x)))


def test_torch_calls_and_tensors():
    torch = pytest.importorskip("torch")
    weight = torch.ones(4)
    for function in (lambda x: weight * x, lambda x: x * weight, lambda x: weight[x]):
        with pytest.raises(InputError, match="captured tensor"):
            trace_row_function(function)
    with pytest.raises(InputError, match=r"torch\.tanh cannot be traced; write fn\.tanh"):
        trace_row_function(lambda x: torch.tanh(x))


def test_a_value_kept_from_another_trace():
    kept = []
    trace_row_function(lambda x: kept.append(x) or x)
    for function in (lambda x: x + kept[0], lambda x: kept[0]):
        with pytest.raises(InputError, match="kept from another"):
            trace_row_function(function)


def chain(steps):
    def function(x):
        for _ in steps:
            x = x * 1.5
        return x

    return function


def test_the_limit_on_operations_ends_even_an_endless_loop():
    start = time.process_time()
    trace_row_function(chain(range(MAX_OPERATIONS - 1)))
    for steps in (range(MAX_OPERATIONS), itertools.count()):
        with pytest.raises(InputError, match=f"more than {MAX_OPERATIONS} operations"):
            trace_row_function(chain(steps))
    assert time.process_time() - start < 2


def test_the_limit_on_reductions():
    def moments(count):
        return lambda x: sum(fn.sum(x + power) for power in range(count))

    trace_row_function(moments(MAX_REDUCTIONS))
    with pytest.raises(InputError, match=f"more than {MAX_REDUCTIONS} reductions"):
        trace_row_function(moments(MAX_REDUCTIONS + 1))


def test_shared_values_are_written_once():
    def doubling(score):
        for _ in range(200):
            score = score * score + score
        return score

    assert trace_element_function(doubling, {"score": "float"}, "float").cpp("f").count("\n") < 410
