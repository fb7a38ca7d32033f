"""Each wrong argument gets an error, before any launch, that says what came and what was expected."""

import re

import numpy as np
import pytest

from dispatcher import FmhaProblem, InputError
from tests.ops.fmha.inputs import on_cpu, sample

DENSE = {"seqlen_q": 5, "seqlen_k": 7}
CACHED = {"seqlen_q": 5, "seqlen_k": 7, "seqlens_k": [5, 6]}
PACKED = {"seqlens_q": [2, 3], "seqlens_k": [4, 6]}
PAGED = {"seqlen_q": 5, "seqlen_k": 8, "seqlens_k": [8, 3], "page_size": 4}


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def assert_refused(fields, sizes, changes, message):
    fmha = on_cpu(hdim_q=8, **fields)
    inputs = sample(on_cpu(hdim_q=8).config, **sizes) | changes
    # The hot path would compile before it looks at the values of index tensors.
    for call in (fmha.run, fmha.reference, *([fmha] if sizes is DENSE else [])):
        with pytest.raises(InputError, match=re.escape(message)):
            call(**inputs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(2, 4, 5, 8, dtype=np.float32)}, "q has dtype float32; expected float16"),
        ({"v": zeros(2, 2, 7, 8, dtype=np.int16)}, "v has dtype int16; expected float16"),
        ({"q": zeros(4, 5, 8)}, "q has shape (4, 5, 8); expected [B, Hq, Sq, 8]"),
        ({"q": zeros(2, 4, 5, 9)}, "q has shape (2, 4, 5, 9); expected [B, Hq, Sq, 8]"),
        ({"k": zeros(1, 2, 7, 8)}, "k has shape (1, 2, 7, 8); expected [2, Hk, Sk, 8]"),
        ({"v": zeros(2, 2, 8, 7)}, "expected [2, 2, 7, 8], which is [batch, heads, length, hdim_v]"),
        ({"q": zeros(2, 3, 5, 8)}, "q has 3 heads and k has 2"),
        ({"k": zeros(2, 0, 7, 8), "v": zeros(2, 0, 7, 8)}, "q has 4 heads and k has 0"),
        ({"k": [1.0]}, "k is list [1.0]; expected a tensor"),
        ({"v": None}, "v is missing"),
        ({"scale": float("inf")}, "scale is float inf; expected a finite number"),
        ({"scale": -1e39}, "scale is float -1e+39; expected a finite number within the range of float32"),
        ({"num_splits": 0}, "num_splits is int 0; expected an integer from 1 to 65535"),
        (
            {"bias": zeros(5, 6)},
            "bias has shape (5, 6); expected one that broadcasts to [B, Hq, Sq, Sk] = [2, 4",
        ),
        ({"bias": zeros(2, 5, 7)}, "bias has shape (2, 5, 7)"),
        ({"bias": zeros(1, 1, 1, 1, 1)}, "bias has shape (1, 1, 1, 1, 1)"),
        ({"bias": zeros(5, 7, dtype=np.uint8)}, "bias has dtype uint8; expected float16 or float32 or bool"),
        ({"alibi_slopes": zeros(2)}, "alibi_slopes has shape (2,); expected [4] or [2, 4]"),
        ({"sinks": zeros(4, dtype=np.float64)}, "sinks has dtype float64; expected float32 or float16"),
        ({"sinks": zeros(2, 4)}, "sinks has shape (2, 4); expected [4]"),
        ({"seqlens_k": np.int64([1, 2])}, "seqlens_k has dtype int64; expected int32"),
        ({"seqlens_k": np.int32([1])}, "seqlens_k has shape (1,); expected [2]"),
        ({"max_seqlen_q": 4}, "max_seqlen_q is int 4; expected an integer from 5"),
        ({"cu_seqlens_q": np.int32([0, 5])}, "expected cu_seqlens_k or block_table"),
        ({"cu_seqlens_k": np.int32([0, 5])}, "cu_seqlens_k came without cu_seqlens_q"),
        ({"block_table": np.int32([[0], [1]])}, "block_table came without seqlens_k"),
        ({"problem": FmhaProblem(2, 4, 2, 5, 9, 8, 8)}, "problem has seqlen_k = 9, and the tensors have 7"),
        ({"problem": zeros(5, 7)}, "problem is a tensor of shape (5, 7); expected an FmhaProblem"),
        ({"is_causal": True}, "fmha has no argument 'is_causal'"),
    ],
)
def test_dense(changes, message):
    assert_refused({}, DENSE, changes, message)


@pytest.mark.parametrize(
    ("sizes", "changes", "message"),
    [
        (CACHED, {"seqlens_k": np.int32([5, 8])}, "seqlens_k[1] is 8; expected 0 to 7"),
        (CACHED, {"seqlens_k": np.int32([-1, 3])}, "seqlens_k[0] is -1; expected 0 to 7"),
        (CACHED, {"max_seqlen_k": 5}, "max_seqlen_k is 5; expected at least 6"),
        (
            PACKED,
            {"cu_seqlens_q": np.int32([0, 2, 6])},
            "cu_seqlens_q runs from 0 to 6; expected 0 to at most 5",
        ),
        (
            PACKED,
            {"cu_seqlens_k": np.int32([1, 4, 10])},
            "cu_seqlens_k runs from 1 to 10; expected 0 to at most 10",
        ),
        (PACKED, {"cu_seqlens_k": np.int32([0, 11, 10])}, "cu_seqlens_k[2] is 10; expected at least 11"),
        (PACKED, {"cu_seqlens_k": np.int32([0, 10])}, "cu_seqlens_k has shape (2,); expected [3]"),
        (PACKED, {"cu_seqlens_q": np.int32([0])}, "cu_seqlens_q has 1 entries; expected at least 2"),
        (PACKED, {"q": zeros(1, 4, 5, 8)}, "expected [tokens, Hq, 8]"),
        (PACKED, {"seqlens_k": np.int32([4, 6])}, "cu_seqlens_k and seqlens_k both"),
        (PACKED, {"max_seqlen_q": 2}, "max_seqlen_q is 2; expected at least 3"),
        (PACKED, {"bias": zeros(3, 5)}, "cover the longest sequences, of 3 queries and 6 keys"),
        (PACKED, {"bias": zeros(0, 6)}, "bias has shape (0, 6)"),
        (PAGED, {"block_table": np.int32([[0, 4], [1, 2]])}, "block_table[0, 1] is 4; expected 0 to 3"),
        (PAGED, {"block_table": np.int32([[0, 1], [-1, 2]])}, "block_table[1, 0] is -1; expected 0 to 3"),
        (PAGED, {"block_table": np.int32([0, 1])}, "expected [2, pages per sequence]"),
        (PAGED, {"seqlens_k": np.int32([9, 3])}, "seqlens_k[0] is 9; expected 0 to 8"),
        (PAGED, {"k": zeros(0, 4, 2, 8), "v": zeros(0, 4, 2, 8)}, "k has 0 pages of 4 keys"),
        (
            PAGED,
            {"v": zeros(4, 2, 4, 8)},
            "expected [4, 4, 2, 8], which is [pages, page size, heads, hdim_v]",
        ),
    ],
)
def test_lengths_and_pages(sizes, changes, message):
    assert_refused({}, sizes, changes, message)


def test_column_major_v():
    assert_refused({"vlayout": "c"}, DENSE, {}, "v has shape (2, 2, 7, 8); expected [2, 2, 8, 7]")
    for sizes in (PACKED, PAGED):
        assert_refused({"vlayout": "c"}, sizes, {}, "packed and paged V need vlayout 'r'")


@pytest.mark.parametrize(
    ("sizes", "found"),
    [
        (DENSE, "there are 5 queries and 7 keys"),
        (CACHED, "sequence 1 has 5 queries and 6 keys"),
        ({"seqlens_q": [2, 3], "seqlens_k": [3, 2]}, "sequence 0 has 2 queries and 3 keys"),
        ({"seqlen_q": 9, "seqlen_k": 8, "page_size": 4}, "there are 9 queries and room for 8 keys"),
    ],
)
def test_causal_with_unequal_lengths_names_both_choices(sizes, found):
    for part in (found, "'top_left'", "'bottom_right'"):
        assert_refused({"mask": "causal"}, sizes, {}, part)


def test_a_stated_problem_that_fits_is_accepted():
    fmha = on_cpu(hdim_q=8)
    for sizes, problem in [(DENSE, (2, 4, 2, 5, 7)), (PACKED, (2, 4, 2, 5, 10)), (PAGED, (2, 4, 2, 5, 8))]:
        inputs = sample(fmha.config, **sizes)
        stated = fmha.reference(**inputs, problem=FmhaProblem(*problem, 8, 8))
        np.testing.assert_array_equal(stated, fmha.reference(**inputs))
