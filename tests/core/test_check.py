"""The rules of the check that hold for every op."""

from math import inf, nan

import ml_dtypes
import numpy as np
import pytest

from dispatcher import InconclusiveError, InputError, MismatchError
from dispatcher.core.check.compare import judge
from dispatcher.plugin import Expected, Sample, rounding_bound
from tests.core.lab import Axpy, Dense, numbers

EMU = "emu:sm_80"
POISON = np.frombuffer(b"\xff\xff", np.float16)[0]
ROWS = 2000


@pytest.mark.parametrize(
    ("got", "value", "bound", "passes"),
    [
        (1.5, 1, 0.5, True),
        (1.5, 1, 0.499, False),
        (0, 0, 0, True),
        (6e-8, 0, 0, False),
        (nan, 1, 1e9, False),
        (nan, nan, nan, True),
        (1, nan, 1, False),
        (1, 2, nan, False),
        (-inf, -inf, 0, True),
        (inf, -inf, inf, False),
        (65504, inf, inf, False),
        (inf, 60000, 100, False),
        (inf, 65500, 100, True),
        (inf, 1e6, 1, True),
        (-inf, 1e6, 1, False),
        (nan, 1, inf, False),
        (inf, 1, inf, False),
        (inf, 1, 1e9, False),
        (POISON, 1, inf, False),
    ],
)
@pytest.mark.filterwarnings("error")
def test_one_element(got, value, bound, passes):
    for shape in ((), (1,)):
        part = Expected("out", (...,), np.full(shape, float(value)), np.full(shape, float(bound)))
        check = judge({"out": np.full(shape, got, np.float16)}, [part])
        assert (
            check.passed is bool(check) is passes
            and (check.max_ratio <= 1) is passes
            and not check.inconclusive
        )


@pytest.mark.parametrize(
    ("got", "value", "max_abs"), [(3, 1, 2), (nan, 1, inf), (-inf, 1, inf), (inf, 1, inf), (inf, 1e6, 0)]
)
def test_an_element_with_no_bound_passes_but_is_not_compared(got, value, max_abs):
    part = Expected("out", (...,), np.array([value, 0, 0, -inf]), np.array([inf, 1, 0, inf]), True)
    check = judge({"out": np.array([got, 0, 0, -inf], np.float16)}, [part, part])
    assert (check.passed, check.coverage, check.unbounded, check.max_abs) == (True, 0.75, 1, max_abs)
    assert str(check).endswith("(75.00% of the elements; 1 have no finite bound, and were not compared)")


@pytest.mark.parametrize(
    ("bound", "compared"), [(inf, 0), (1e30, 0), (65505, 0), (65504, 2), (1, 2), (0.99, 2)]
)
def test_a_bound_as_large_as_the_output_is_inconclusive(bound, compared):
    outputs = {"out": np.ones(2, np.float16), "lse": np.ones(2, np.float32)}
    parts = [
        Expected(name, (...,), np.ones(2), np.array(each)) for name, each in (("out", bound), ("lse", 0))
    ]
    check = judge(outputs, parts)
    assert (check.passed, check.inconclusive) == (bound < 1, bound >= 1)
    assert (check.compared, check.unbounded, check.failures) == (compared + 2, 2 - compared, 0)


@pytest.mark.parametrize(("got", "failures"), [(nan, 1), (inf, 1), (POISON, 2)])
def test_only_an_overflow_excuses_what_is_not_finite(got, failures):
    part = Expected("out", (...,), np.ones(2), np.array(inf), np.array([True, False]))
    assert judge({"out": np.full(2, got, np.float16)}, [part]).failures == failures


def test_run_raises_where_the_check_is_inconclusive(axpy, monkeypatch):
    unbounded = [Expected("sum", (...,), np.zeros((6, 10)), np.array(inf))]
    monkeypatch.setattr(Axpy, "expected", lambda *_: unbounded)
    with pytest.raises(InconclusiveError, match=r'inconclusive: .*error bound.*check="off"') as caught:
        axpy(EMU).run(numbers())
    assert not caught.value.result.check and axpy(EMU).verify(numbers(), numbers()).inconclusive


def test_the_worst_element_is_the_furthest_out_for_its_own_bound():
    got = np.array([[0, 0], [8, 0], [0, 3]], np.float32)
    parts = [
        Expected("out", (slice(2),), np.zeros((2, 2)), np.array(4.0)),
        Expected("out", (np.array([2]),), np.zeros((1, 2)), np.array(1.0)),
    ]
    check = judge({"out": got}, parts)
    assert (check.worst_index, check.max_ratio, check.max_abs, check.failures) == ((2, 1), 3, 8, 2)
    assert str(check) == "failed at 2 of 6 elements: out[2, 1] is 3; expected 0 within 1"
    with pytest.raises(RuntimeError, match=r"covers 66\.67%"):
        judge({"out": got}, parts[:1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_one_rounding_is_within_its_bound_and_two_steps_are_not(dtype):
    value = np.geomspace(1e-9, 6e4, 999)
    rounded, bound = value.astype(dtype), rounding_bound(value, 0, np.dtype(dtype))
    beyond = (rounded.view(f"u{rounded.itemsize}") + 2).view(dtype)
    assert (abs(rounded.astype(float) - value) <= bound).all()
    assert (abs(beyond.astype(float) - value) > bound).all()


@pytest.mark.parametrize("check", ["full", "sample"])
@pytest.mark.parametrize("where", [EMU, "remote"])
def test_an_unwritten_element_fails_even_if_out_held_the_answer(axpy, remote, where, check):
    x = numbers(ROWS, 2)
    with pytest.raises(MismatchError, match=rf"axpy by dense on {where}.* sum\[777, 1\] is nan") as caught:
        axpy(where, Dense(skipped=1555)).run(x, out=x.copy(), check=check, seed=0)
    assert not caught.value.result.check.passed and caught.value.result.output[0, 1] == 1


def test_auto_is_full_until_the_reference_would_take_a_second(axpy):
    add = axpy(EMU)
    checks = [add.verify(x, x) for x in (numbers(ROWS, 49), numbers(ROWS, 51))]
    assert [(check.mode, check.coverage < 0.1) for check in checks] == [("full", False), ("sample", True)]


def test_each_sample_is_fresh_and_its_seed_repeats_it(axpy):
    add, x = axpy(EMU), numbers(ROWS, 2)
    wrong = (x + np.sin(np.arange(ROWS))[:, None] ** 99).astype(np.float32)
    checks = [add.verify(wrong, x, check="sample") for _ in range(4)]
    assert len({check.seed for check in checks}) == 4
    assert all(add.verify(wrong, x, check="sample", seed=check.seed) == check for check in checks)
    assert len({add.verify(wrong, x, check="sample", seed=seed).failures for seed in range(8)}) > 1


@pytest.mark.parametrize("row", [0, 63, 64, 127, 128, 1919, 1920, ROWS - 1])
def test_every_sample_holds_the_ends_and_the_tile_edges(axpy, row):
    x, wrong = numbers(ROWS, 2), numbers(ROWS, 2)
    wrong[row, 1] += 1
    assert axpy(EMU).verify(wrong, x, check="sample").worst_index == (row, 1)


@pytest.mark.parametrize(("rightful", "stray"), [(1, nan), (1, -inf), (-inf, nan), (-inf, inf), (nan, inf)])
def test_a_sample_scans_the_whole_output_whatever_else_is_odd(axpy, rightful, stray):
    x = numbers(ROWS, 2)
    x[:, 0] = rightful
    wrong, add = x.copy(), axpy(EMU)
    assert add.verify(wrong, x, check="sample", seed=0).passed
    wrong[777, 1] = stray
    assert add.verify(wrong, x, check="sample", seed=0).worst_index == (777, 1)


def test_a_reference_that_ignores_the_scan_cannot_pass(axpy, monkeypatch):
    expected, x, wrong = Axpy.expected, numbers(ROWS, 2), numbers(ROWS, 2)
    blind = Sample(np.random.default_rng(0), {"sum": np.zeros((0, 2), int)})
    monkeypatch.setattr(Axpy, "expected", lambda op, call, inputs, _: expected(op, call, inputs, blind))
    wrong[777, 1] = nan
    with pytest.raises(RuntimeError, match="leaves out a NaN"):
        axpy(EMU).verify(wrong, x, check="sample")


def test_reference_and_verify_need_no_device(axpy):
    add, x = axpy("cuda:99", scaled=True), numbers()
    answers = add.reference(x, x, scale=0.1)
    assert answers[1].dtype == np.float64 and np.array_equal(answers[1], 0.1 * x.astype(float))
    assert add.verify(answers, x, x, scale=0.1) and not add.verify(answers[::-1], x, x, scale=0.1)


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        (numbers(), {"check": "off"}, "check is 'off'"),
        (numbers(), {"check": "ful"}, "did you mean 'full'"),
        (numbers(), {"check": False}, "check is False"),
        (numbers(), {"seed": -1}, "seed is -1"),
        (numbers(5), {}, r"sum has shape \(5, 10\); expected \[6, 10\]"),
        (numbers(dtype=np.float16), {}, "sum has dtype float16"),
        ((numbers(), numbers()), {}, "output has 2 tensors; expected 1"),
        (None, {}, "output has 0 tensors"),
    ],
)
def test_a_wrong_call_of_verify(axpy, output, options, message):
    with pytest.raises(InputError, match=message):
        axpy(EMU).verify(output, numbers(), **options)
