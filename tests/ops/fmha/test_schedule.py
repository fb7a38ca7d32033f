"""Work shared out by the real lengths: uneven decoding, and prompts and decodes in one call."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher import FmhaKernelConfig, setup_dispatcher
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.fmha.variants import splitting
from dispatcher.ops.fmha.variants.hopper import HopperVariant
from dispatcher.ops.fmha.variants.portable import PortableVariant
from tests.ops.fmha.engine import Engine, few_examples
from tests.ops.fmha.inputs import same_bits, sample
from tests.ops.fmha.test_tables import assert_only_these_are_nan, changed, hot_path  # noqa: F401
from tests.support import planted, to_host

UNITS = 6
HEADS = {"nhead_q": 4, "nhead_k": 2}
UNEVEN = HEADS | {"seqlen_q": 1, "seqlens_k": [3, 900, 0, 130, 64, 257]}
MIXED = HEADS | {"seqlens_q": [1, 140, 0, 2, 70, 1, 20], "seqlens_k": [700, 150, 9, 130, 300, 0, 260]}


class FewUnits:
    """Small inputs then give each block several sequences, as large ones do on a whole GPU."""

    def plan(self, call, arch):
        return super().plan(call, replace(arch, units=UNITS))


class FewPortable(FewUnits, PortableVariant):
    pass


class FewHopper(FewUnits, HopperVariant):
    pass


class Small(Engine):
    wgmma = FewHopper()

    @property
    def portable(self):
        return FewPortable(get_device(self.target).arch.matrix)


@pytest.fixture
def engine(engine, monkeypatch):
    monkeypatch.setattr(splitting, "_SHORT_PART", 0)
    return Small(engine.target, engine.variant)


def with_fault(engine, fmha, *change):
    variant = planted(engine.wgmma if engine.variant else engine.portable, *change)
    return setup_dispatcher(fmha.config, engine.target, variant)


@pytest.mark.one_in(2)
def test_any_lengths(engine):
    fmha, calls = engine.setup(mask="bottom_right"), []
    keys = st.one_of(st.integers(0, 3), st.integers(0, 140), st.integers(0, 700))
    queries = st.one_of(st.integers(0, 2), st.integers(0, 40), st.integers(0, 150))

    @few_examples(10 if engine.emulated else 60)
    @given(st.lists(st.tuples(queries, keys), min_size=1, max_size=6), st.booleans(), st.integers(1, 3))
    def draw(lengths, packed, heads):
        seqlens_q, seqlens_k = map(list, zip(*lengths, strict=True))
        sizes = {"seqlens_q": seqlens_q} if packed else {"seqlen_q": seqlens_q[0] % 50 + 1}
        calls.append(sample(fmha.config, nhead_q=2 * heads, nhead_k=heads, seqlens_k=seqlens_k, **sizes))

    draw()
    engine.run_each(fmha, calls)


@pytest.mark.parametrize("sizes", [UNEVEN, MIXED], ids=["uneven", "mixed"])
@pytest.mark.one_in(2, start=1)
def test_pages_and_sinks_and_the_same_bits_again(engine, sizes):
    fmha = engine.setup(mask="bottom_right")
    inputs = engine.place(sample(fmha.config, **sizes, page_size=16, sinks=True))
    notes = fmha.explain(**inputs).notes
    assert (notes["splits"], "prefill" in notes["shape"]) == ("by length", sizes is MIXED)
    first = engine.run(fmha, inputs)
    assert all(same_bits(to_host(fmha(**inputs)), first) for _ in range(1 if engine.emulated else 20))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"mask": "bottom_right", "window_left": 200}, {"page_size": 8}),
        ({"mask": "top_left", "hdim_q": 256, "data_type": "bf16"}, {"page_size": 16}),
        ({"softcap": 9.0, "dropout": True}, {"bias": "additive", "alibi_slopes": True}),
        ({"kv_data_type": "fp8", "hdim_q": 128}, {"page_size": 16}),
    ],
    ids=str,
)
def test_with_other_features(engine, fields, sizes):
    fmha = engine.setup(**fields)
    engine.run_each(fmha, [sample(fmha.config, **lengths, **sizes) for lengths in (UNEVEN, MIXED)])


@pytest.mark.one_in(2)
def test_more_sequences_than_a_block_has_threads(engine):
    fmha = engine.setup(mask="bottom_right")
    seqlens_q, seqlens_k = np.zeros((2, 600), int)
    seqlens_q[[1, 298, 299, 598]], seqlens_k[[1, 298, 299, 598]] = [1, 2, 130, 1], [300, 500, 140, 400]
    sizes = {"seqlens_q": seqlens_q.tolist(), "seqlens_k": seqlens_k.tolist()}
    engine.run(fmha, sample(fmha.config, **HEADS, **sizes))


@pytest.mark.one_in(2)
def test_a_sequence_gets_blocks_in_proportion_to_its_keys(engine):
    """The fault makes the merge count the parts."""
    sound = engine.setup(mask="bottom_right")
    fmha = with_fault(
        engine,
        sound,
        "fmha/forward/merge.cpp",
        "load<Denominator>(p.denominators + 2 * part)",
        "{100.f, 1.f}",
    )
    inputs = sample(fmha.config, nhead_q=1, nhead_k=1, seqlen_q=1, seqlens_k=[3072] * 4)
    for lengths in ([3072, 1, 1, 1], [1, 1024, 1, 3072]):
        _, lse = to_host(fmha(**engine.place(inputs | {"seqlens_k": np.int32(lengths)})))
        parts = np.maximum(np.exp(lse.ravel() - 100), 1)
        assert parts.sum() > UNITS
        np.testing.assert_allclose(
            parts, parts.max() * np.divide(lengths, max(lengths)), rtol=0.25, atol=1.01
        )


@pytest.mark.sweep
def test_each_sequence_gets_the_tile_that_suits_it(engine):
    """The fault gives the tile's rows as the LSE, unless the keys are cut, as only the small tile does."""
    sound = engine.setup(mask="bottom_right")
    fmha = with_fault(engine, sound, "fmha/forward/epilogue.h", "denominator.lse()", "1e3f * kBlockM")
    for queries, keys, large in [
        ([1, 300, 2, 200], [900, 300, 50, 400], [False, True, False, True]),
        # One block would take far longer over the short prompt than all others over the rest.
        ([1, 70, 2, 300], [90, 9000, 50, 300], [False, False, False, True]),
    ]:
        inputs = sample(fmha.config, nhead_q=1, nhead_k=1, seqlens_q=queries, seqlens_k=keys)
        _, lse = to_host(fmha(**engine.place(inputs)))
        np.testing.assert_array_equal(lse[0] > 1e5, np.repeat(large, queries))
        engine.run(sound, inputs)


@pytest.mark.sweep
def test_threads_that_read_the_survey_while_it_is_written(engine):
    """They may get different values, and must still agree on a share."""
    sound = engine.setup(mask="bottom_right")
    fmha = with_fault(
        engine, sound, "fmha/forward/shares.h", "read_index(&survey_of(p).teams)", "2 + thread_id()"
    )
    engine.run(fmha, sample(fmha.config, **MIXED, page_size=16))


@pytest.mark.sweep
def test_a_wrong_page_in_a_sequence_that_is_cut(engine, hot_path):  # noqa: F811
    fmha = engine.setup(mask="bottom_right")
    inputs = sample(fmha.config, **MIXED, page_size=16)
    expected = engine.run(fmha, inputs)
    assert_only_these_are_nan(hot_path(fmha, changed(inputs, "block_table", (0, 40), -1)), expected, 0)
    out, _ = hot_path(fmha, changed(inputs, "cu_seqlens_q", slice(2, 5), [0, 234, 0]), sanitized=False)
    assert np.isnan(out).all()


@pytest.mark.one_in(2)
def test_a_hidden_nan_in_a_share(engine):
    fmha = engine.setup(mask="bottom_right")
    inputs = sample(fmha.config, **MIXED)
    inputs["v"][inputs["cu_seqlens_k"][[2, 4, 7]] - 1] = np.nan
    out, _ = engine.run(fmha, inputs)
    assert np.isnan(out).any(axis=(1, 2)).sum() == 3


@pytest.mark.parametrize("seqlens_q", [None, [1, 700, 1, 3, 1, 90, 1, 1]])
def test_a_graph_follows_the_lengths(gpu, seqlens_q):
    cupy = pytest.importorskip("cupy")
    config = FmhaKernelConfig(hdim_q=64, lse=True, mask="bottom_right")
    fmha = setup_dispatcher(config, gpu.target, gpu.variant or get_device(gpu.target).arch.matrix)
    queries = {"seqlens_q": seqlens_q} if seqlens_q else {"seqlen_q": 1}
    inputs = gpu.place(sample(config, nhead_q=16, nhead_k=4, seqlens_k=[6000] * 8, page_size=16, **queries))
    fmha(**inputs)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        captured = fmha(**inputs)
        graph = stream.end_capture()
        for rng in map(np.random.default_rng, range(4)):
            inputs["seqlens_k"].set(np.int32(6000 * rng.random(8) ** 3))
            if seqlens_q:
                inputs["cu_seqlens_q"][1:].set(np.int32(np.cumsum(rng.permutation(seqlens_q))))
            graph.launch(stream)
            stream.synchronize()
            assert same_bits(to_host(captured), gpu.run(fmha, inputs))
