"""The ways in which `wgmma` loads what is no plain box: pages, and column-major V at odd lengths."""

import numpy as np
import pytest

from dispatcher import MismatchError, setup_dispatcher
from dispatcher.core.plugins.targets import get_device
from tests.ops.fmha.engine import Engine, NeverIdle
from tests.ops.fmha.inputs import sample
from tests.support import planted


class TilesAlone(Engine):
    """A NaN that is loaded by mistake must show, and not be mended by recomputing its rows."""

    @property
    def wgmma(self):
        return planted(NeverIdle(), "fmha/forward/hopper.cpp", "consumer.needs_recompute()", "false")


@pytest.fixture
def hopper(gpu_target):
    if "wgmma" not in get_device(gpu_target).arch.features:
        pytest.skip("needs a Hopper GPU")
    return TilesAlone(gpu_target, "wgmma")


def with_gap(inputs, gap):
    """NaN between the rows of V."""
    padded = np.pad(inputs["v"], [(0, 0)] * 3 + [(0, gap)], constant_values=np.nan)
    return inputs | {"v": padded[..., : inputs["v"].shape[3]]}


def assert_all_served(engine, fmha, calls):
    assert len(engine.run_each(fmha, calls)) == len(calls)


@pytest.mark.parametrize("seqlen_q", [1, 200])
@pytest.mark.parametrize("hdim", [64, 128, 256])
def test_every_distance_between_rows(hopper, hdim, seqlen_q):
    fmha = hopper.setup(hdim_q=hdim, vlayout="c", mask="bottom_right")
    calls = [sample(fmha.config, batch=1, seqlen_q=seqlen_q, seqlen_k=keys) for keys in (517, 519) * 4]
    calls = [with_gap(inputs, 8 + (pitch - inputs["v"].shape[3]) % 8) for pitch, inputs in enumerate(calls)]
    assert {inputs["v"].strides[2] % 16 for inputs in calls} == set(range(0, 16, 2))
    assert_all_served(hopper, fmha, calls)


@pytest.mark.parametrize("hdim_v", [8, 40, 96, 136])
def test_heads_that_fill_no_panel(hopper, hdim_v):
    fmha = hopper.setup(hdim_v=hdim_v, vlayout="c", data_type="bf16")
    sizes = [{"seqlen_q": 150}, {"seqlen_q": 2, "num_splits": 3 if hdim_v <= 128 else 1}]
    calls = [sample(fmha.config, seqlen_k=keys, **each) for each in sizes for keys in (1, 3, 129, 391)]
    assert_all_served(hopper, fmha, calls)


@pytest.mark.parametrize("window_left", [None, 77])
@pytest.mark.parametrize("sizes", [{"seqlen_q": 140}, {"seqlen_q": 1, "num_splits": 3}], ids=str)
def test_a_column_major_cache_with_nan_beyond_each_sequence(hopper, sizes, window_left):
    fmha = hopper.setup(hdim_q=128, vlayout="c", mask="bottom_right", window_left=window_left)
    inputs = sample(fmha.config, seqlens_k=[704, 0, 1, 33, 512, 259], **sizes)
    for values, length in zip(inputs["v"], inputs["seqlens_k"], strict=True):
        values[..., length:] = np.nan
    assert_all_served(hopper, fmha, [inputs, with_gap(inputs, 3)])


@pytest.mark.parametrize("sizes", [{"seqlen_q": 70}, {"seqlen_q": 1}], ids=str)
def test_copied_v_into_an_output_with_gaps(hopper, sizes):
    fmha = hopper.setup(vlayout="c", hdim_v=72, lse=False)
    inputs = sample(fmha.config, seqlen_k=203, **sizes)
    wide = hopper.place({"out": np.full((*inputs["q"].shape[:3], 146), 7, np.float16)})["out"]
    assert_all_served(hopper, fmha, [inputs | {"out": wide[..., :144:2]}])
    assert (wide[..., 1::2] == 7).all()
    assert (wide[..., 144:] == 7).all()


@pytest.mark.parametrize("hdim", [64, 128, 256])
@pytest.mark.parametrize("storage", [{"page_size": 16}, {}], ids=["paged", "copied"])
def test_many_jobs_for_each_block(hopper, hdim, storage):
    fmha = hopper.setup(hdim_q=hdim, mask="bottom_right", vlayout="r" if storage else "c")
    lengths = {"nhead_q": 16, "nhead_k": 8, "seqlens_k": [3 + 13 * n for n in range(39)]}
    calls = [sample(fmha.config, seqlen_q=seqlen_q, **lengths, **storage) for seqlen_q in (1, 70)]
    assert len(hopper.run_each(fmha, calls, check="sample")) == len(calls)


@pytest.mark.parametrize("page_size", [8, 16, 24, 64, 256])
def test_a_sequence_ends_anywhere_in_its_page(hopper, page_size):
    fmha = hopper.setup(hdim_q=128, mask="bottom_right")
    lengths = [256 + rest for rest in (0, 1, 7, 8, 9, 15, 16, 17, 31, 33)]
    calls = [sample(fmha.config, seqlen_q=rows, seqlens_k=lengths, page_size=page_size) for rows in (1, 90)]
    assert all(np.isnan(inputs["v"]).any() for inputs in calls)
    assert_all_served(hopper, fmha, calls)


def test_these_inputs_show_it_if_the_rest_of_a_page_is_not_cleared(hopper):
    config = hopper.setup().config
    faulty = planted(hopper.wgmma, "fmha/forward/hopper_producer.h", "piece, spare)", "piece, 0 * spare)")
    inputs = sample(config, seqlen_q=70, seqlens_k=[203, 77], page_size=16)
    with pytest.raises(MismatchError):
        hopper.run(setup_dispatcher(config, hopper.target, faulty), inputs)
