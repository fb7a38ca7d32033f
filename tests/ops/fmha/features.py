"""Attention's features, one at a time and drawn in combinations."""

import random

from hypothesis import strategies as st

from dispatcher import fn


def relative_tanh(score, b, h, i, j, tanh=fn.tanh):
    """It is not linear, so it shows the order of the modifiers."""
    return 4 * tanh(score / 4) + ((i - j) % 7 - 3) * 0.25 * (h + 1) + (j % 2) * b


def blocks_and_stripes(b, h, i, j):
    return (i // 48 == j // 48) | (((j + h + b) % 5 == 0) & ~(i % 11 == 3))


# For each name, the fields of the config and the sizes of the sample inputs.
FEATURES = {
    "plain": ({}, {}),
    "scale": ({}, {"scale": -0.3}),
    "top_left": ({"mask": "top_left"}, {}),
    "bottom_right": ({"mask": "bottom_right"}, {}),
    "causal": ({"mask": "causal"}, {}),
    "window": ({"mask": "bottom_right", "window_left": 70}, {}),
    "two_sided_window": ({"mask": "top_left", "window_left": 5, "window_right": 40}, {}),
    "softcap": ({"softcap": 5.0}, {}),
    "wide_softcap": ({"softcap": 1e7}, {}),
    "alibi": ({}, {"alibi_slopes": True}),
    "alibi_top_left": ({"mask": "top_left"}, {"alibi_slopes": True}),
    "sinks": ({"mask": "bottom_right"}, {"sinks": True}),
    "additive_bias": ({}, {"bias": "additive"}),
    "float32_bias": ({"mask": "top_left"}, {"bias": "float32"}),
    "boolean_bias": ({}, {"bias": "bool"}),
    "seqlens_k": ({"mask": "bottom_right"}, {"seqlens_k": True}),
    "packed": ({"mask": "causal"}, {"packed": True}),
    "packed_unequal": ({"mask": "bottom_right"}, {"packed": True}),
    "paged": ({}, {"page_size": 16}),
    "packed_and_paged": ({"mask": "bottom_right"}, {"packed": True, "page_size": 3}),
    "score_mod": ({"score_mod": relative_tanh}, {}),
    "mask_mod": ({"mask_mod": blocks_and_stripes}, {}),
    "splits": ({"mask": "top_left"}, {"num_splits": 3}),
}


def combination(seed, head_sizes):
    """The fields of a config, and the sizes that turn features on."""
    rng = random.Random(seed)

    def pick(*choices):
        return choices[int(rng.random() * len(choices))]

    storage = pick(
        {}, {"seqlens_k": True}, {"packed": True}, {"page_size": 16}, {"packed": True, "page_size": 5}
    )
    fields = {
        "data_type": pick("fp16", "bf16"),
        "hdim_q": pick(*head_sizes),
        "hdim_v": pick(None, *head_sizes),
        "layout": pick("bhsd", "bshd"),
        "vlayout": "r" if storage.keys() & {"packed", "page_size"} else pick("r", "c"),
        "mask": pick("no", "top_left", "bottom_right"),
        "softcap": pick(None, 8.0),
        "score_mod": pick(None, relative_tanh),
        "mask_mod": pick(None, blocks_and_stripes),
        "lse": True,
    }
    if fields["mask"] != "no":
        fields |= {"window_left": pick(None, 0, 3, 100), "window_right": pick(None, 1, 70)}
    operands = {
        "bias": pick(None, "additive", "float32", "bool"),
        "alibi_slopes": pick(False, True),
        "sinks": pick(False, True),
    }
    return fields, storage | operands


@st.composite
def shapes(draw, longest):
    edges = [edge + side for edge in (16, 32, 64, 128, 192, 256) for side in (-1, 0, 1) if edge < longest]
    length = st.one_of(st.integers(1, longest), st.sampled_from([1, 2, 3, *edges]))
    nhead_k = draw(st.integers(1, 2))
    return {
        "batch": draw(st.integers(1, 3)),
        "nhead_k": nhead_k,
        "nhead_q": nhead_k * draw(st.sampled_from([1, 2, 3, 5])),
        "seqlen_q": draw(length),
        "seqlen_k": draw(length),
    }
