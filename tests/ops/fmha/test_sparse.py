"""Tiles that a mask hides are skipped, in both passes, and that changes no result."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher import FmhaBackwardConfig, fn, setup_dispatcher
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.fmha_bwd.samples import forward_results
from dispatcher.ops.fmha_bwd.variants import hopper, portable
from tests.ops.fmha.engine import few_examples
from tests.ops.fmha.inputs import same_bits, sample
from tests.ops.fmha.test_schedule import Small
from tests.ops.fmha.test_tables import hot_path  # noqa: F401
from tests.support import planted, to_host

LONGEST = 400


def documents_and_blocks(b, h, i, j, doc, chosen):
    return (doc[b, i] == doc[b, j]) | chosen[h, i // 64, j // 64]


def drawn_mask(rng, batch, heads):
    """Documents of any length, not always numbered in order, and a few blocks."""
    doc = np.cumsum(rng.random((batch, LONGEST)) < rng.choice([0.002, 0.01, 0.05]), axis=1, dtype=np.int32)
    chosen = rng.random((heads, 7, 7)) < rng.choice([0, 0.05, 0.3, 1])
    return {"doc": doc * 5 % 7 if rng.random() < 0.3 else doc, "chosen": chosen}


def drawn_bias(rng, batch, heads):
    """Rectangles at any place, with any axes broadcast, and rows that may start anywhere."""
    shape = [rng.choice([size, 1], p=[0.7, 0.3]) for size in (batch, heads, LONGEST)]
    bias = np.zeros((*shape, LONGEST + rng.choice([0, 3])), bool)
    for part in bias.reshape(-1, *bias.shape[2:]):
        for top, left, bottom, right in rng.integers(-150, 300, (2, 4)):
            part[max(top, 0) * (len(part) > 1) : bottom + 300, max(left, 0) : right + 200] = True
    return {"bias": bias}


def with_mask(inputs, mask):
    if "bias" in mask and inputs["q"].ndim == 4:
        keys = inputs["k"].shape[2] if "block_table" not in inputs else inputs["block_table"].shape[1] * 16
        mask = {"bias": mask["bias"][:, :, : inputs["q"].shape[2], :keys]}
    return inputs | mask


def drawn_calls(count, draw_mask, storages):
    """Sizes, with lengths that are seldom a multiple of a tile, and a mask for each."""
    calls, lengths = [], st.integers(70, LONGEST - 16)

    @few_examples(count)
    @given(
        st.lists(st.tuples(lengths, lengths), min_size=1, max_size=2),
        st.sampled_from(storages),
        st.integers(),
    )
    def draw(pairs, storage, seed):
        rng, (queries, keys) = np.random.default_rng(abs(seed)), map(list, zip(*pairs, strict=True))
        sizes = {
            "dense": {"batch": len(pairs), "seqlen_q": queries[0], "seqlen_k": keys[0]},
            "lengths": {"seqlen_q": queries[0], "seqlens_k": keys},
            "packed": {"seqlens_q": queries, "seqlens_k": keys},
        }[storage]
        heads = {"nhead_q": 2, "nhead_k": int(rng.integers(1, 3))}
        calls.append((sizes | heads, draw_mask(rng, len(pairs), 2)))

    draw()
    return calls


class FewUnits:
    """So that the items are ordered too."""

    def plan(self, call, arch):
        return super().plan(call, replace(arch, units=1))


class Portable(FewUnits, portable.PortableVariant):
    pass


class Hopper(FewUnits, hopper.HopperVariant):
    pass


def backward_on(engine, fault=None, **fields):
    variant = Hopper() if engine.variant else Portable(get_device(engine.target).arch.matrix)
    variant = planted(variant, *fault) if fault else variant
    return setup_dispatcher(FmhaBackwardConfig(hdim_q=64, **fields), engine.target, variant)


def backward_sample(op, sizes, mask):
    inputs = with_mask(op.op.sample_inputs(op.config, np.random.default_rng(0), **sizes), mask)
    return inputs | forward_results(op.config, inputs)


KINDS = pytest.mark.parametrize(
    ("fields", "draw_mask"),
    [({"mask_mod": documents_and_blocks}, drawn_mask), ({"mask": "bottom_right"}, drawn_bias)],
    ids=["mask_mod", "bias"],
)


@KINDS
def test_random_masks(engine, fields, draw_mask):
    fmha = engine.setup(**fields)
    drawn = drawn_calls(8 if engine.emulated else 40, draw_mask, ["dense", "lengths", "packed"])
    calls = [with_mask(sample(fmha.config, **sizes), mask) for sizes, mask in drawn]
    assert sum("attention_search" in str(fmha.explain(**call).launches) for call in calls) > len(calls) / 2
    engine.run_each(fmha, calls)


@KINDS
@pytest.mark.one_in(4, start=1)
@pytest.mark.parametrize("deterministic", [False, True])
def test_random_masks_backward(engine, fields, draw_mask, deterministic):
    op = backward_on(engine, **fields, deterministic=deterministic)
    storages = ["dense", "packed"] + ["lengths"] * (not engine.variant)
    for sizes, mask in drawn_calls(5 if engine.emulated else 12, draw_mask, storages):
        inputs = engine.place(backward_sample(op, sizes, mask))
        first = to_host(op.run(**inputs, check="full").output)
        assert not deterministic or same_bits(to_host(op(**inputs)), first)


@pytest.mark.sweep
def test_pages_and_decodes_beside_prompts(engine):
    engine = Small(engine.target, engine.variant)
    fmha = engine.setup(mask="bottom_right", mask_mod=documents_and_blocks)
    sizes = {"seqlens_q": [1, 300, 2, 170], "seqlens_k": [390, 333, 9, 371], "page_size": 16}
    inputs = sample(fmha.config, nhead_q=2, nhead_k=1, **sizes) | drawn_mask(np.random.default_rng(1), 4, 2)
    assert fmha.explain(**inputs).notes["shape"] == "prefill and decode"
    engine.run(fmha, inputs)


def same_document(b, h, i, j, doc):
    return doc[b, i] == doc[b, j]


@pytest.mark.sweep
def test_hidden_tiles_are_skipped_and_shown_ones_not_masked(engine):
    """With the masks gone from the kernels, whole tiles still come out right. The ids change in place."""
    fault = (
        "fmha/common/scores.h",
        "if (work.masking == kShowsAll) return;",
        "if (work.masking != kShowsAll) scores.map([](float, int, int) { return not_a_number(); });\nreturn;",
    )
    sizes = {"batch": 1, "nhead_q": 1, "seqlen_q": 640}
    backward = backward_on(engine, fault, mask_mod=same_document)
    # At 64, `mma` has tiles of 112 keys, which the documents would cut.
    hdim = 128 if get_device(engine.target).arch.matrix == "mma" else 64
    config = engine.setup(mask_mod=same_document, hdim_q=hdim).config
    variant = planted(engine.wgmma if engine.variant else engine.portable, *fault)
    variant = planted(variant, "fmha/forward/recompute.h", "sums.values[i] * denominator.reciprocal()", "7.f")
    forward = setup_dispatcher(config, engine.target, variant)
    inputs = engine.place(sample(config, **sizes))
    for tiles in ([0, 0, 1, 2, 2], [3, 1, 3, 1, 1]):
        doc = np.repeat(np.int32(tiles), 128)[None]
        inputs["doc"][...] = engine.place({"doc": doc})["doc"]
        assert forward.run(**inputs, check="full").check.passed
        assert backward.run(
            **engine.place(backward_sample(backward, sizes, {"doc": doc})), check="full"
        ).check


@pytest.mark.sweep
def test_a_block_takes_over_a_tile_of_dq_from_itself(engine):
    """One job's only step and the next one's first add to the same rows, through different waves."""
    op = backward_on(engine, mask_mod=lambda b, h, i, j: (i + j) // 128 == 3, deterministic=True)
    sizes = {"batch": 1, "nhead_q": 4, "nhead_k": 4, "seqlen_q": 300, "seqlen_k": 397}
    assert op.run(**engine.place(backward_sample(op, sizes, {})), check="full").check.passed


RULES = {
    "window": lambda b, h, i, j: (fn.abs(i - j) < 150) & ~(j - i > 20),
    "chunks": lambda b, h, i, j: (i // 130 == j // 130) ^ (j < 40),
    "far stripes": lambda b, h, i, j: (i - j) % 300 < 140,
    "floats": lambda b, h, i, j: fn.where(j > 300, (i - j) / 7.0 <= 3, fn.log(i - 100.0) * j > 500),
    "square": lambda b, h, i, j: (i - j) * (i - j) > 9000,
    "division": lambda b, h, i, j: i // (j - 200) > 1,
    "wrapping": lambda b, h, i, j: (i + j) * 2**55 > 0,
}


@pytest.mark.sweep
@pytest.mark.parametrize("mask_mod", RULES.values(), ids=RULES)
def test_each_rule_for_bounds(engine, mask_mod):
    fmha = engine.setup(mask_mod=mask_mod)
    engine.run(fmha, sample(fmha.config, batch=1, nhead_q=1, seqlen_q=600, seqlen_k=530))


@pytest.mark.sweep
def test_an_index_outside_its_tensor_gives_nan_even_in_a_hidden_tile(engine, hot_path):  # noqa: F811
    fmha = engine.setup(mask_mod=same_document)
    inputs = sample(fmha.config, batch=1, nhead_q=1, seqlen_q=300, seqlen_k=400)
    out, _ = hot_path(fmha, inputs | {"doc": np.arange(399, dtype=np.int32)[None] // 128})
    assert np.isnan(out).all()
