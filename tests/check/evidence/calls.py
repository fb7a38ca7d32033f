"""Seeded random calls of our kernels, none of which may fail."""

import math
import random
from itertools import chain

import numpy as np

from dispatcher import setup_dispatcher
from dispatcher.ops.common.quantized.formats import FORMATS
from tests.check.attention import CHARACTERS, with_character
from tests.check.degenerate import degenerate
from tests.check.evidence.margins import margin, summarise
from tests.ops.fmha.features import combination

_CALLS_OF_A_CONFIG = 125
_PLAIN = [{}, {"mask": "bottom_right"}, {"mask": "top_left", "window_left": 300}]


def _length(rng, most):
    return round(math.exp(rng.uniform(0, math.log(most))))


def _attention(rng, seed):
    fields, features = combination(seed, (8, 64, 128))
    if rng.random() < 0.75:  # The bound is sharpest with no feature.
        fields = {"data_type": fields["data_type"], "hdim_q": rng.choice([64, 128]), **rng.choice(_PLAIN)}
        features = rng.choice([{}, {}, {"alibi_slopes": True}, {"page_size": 64}, {"packed": True}])

    def draw(op, config, numbers):
        keys, group = 8 * _length(rng, 1024) - rng.randrange(8), rng.choice([1, 1, 4])
        if rng.random() < 0.01:
            keys = rng.randint(2**13, 2**17)
        queries = rng.choice([1, *[rng.randint(1, max(min(2**17 // keys, 512) // group, 2))] * 3])
        sizes = {"batch": 1 if keys > 500 else 2, "nhead_k": 1, "nhead_q": group} | features
        sizes |= {"seqlen_q": queries, "seqlen_k": keys, "num_splits": rng.choice([None, None, 1, 5])}
        character = rng.choice([*CHARACTERS, "normal", "normal", *["degenerate"] * 6])
        inputs = with_character(
            config, op.sample_inputs(config, numbers, **sizes), character, rng.getrandbits(32)
        )
        return f"attention, {character}", sizes, inputs

    return {"op": "fmha", **fields}, draw


def _gemv(rng, _):
    name = rng.choice(list(FORMATS))

    def draw(op, config, numbers):
        length = 256 * _length(rng, 512)
        sizes = {"k": length, "n": max(_length(rng, 2**19 // length), 3), "m": rng.choice([1, 3, 8, 40])}
        inputs = op.sample_inputs(config, numbers, **sizes, **({"x_type": "float"} if name == "int8" else {}))
        x, weight = inputs["x"], inputs["weight"]
        character = rng.choice(["normal", "degenerate", "repeated"])
        if character != "normal":
            x[...] = degenerate(numbers, x.shape, x.dtype)
        if character == "repeated":
            weight[...] = np.tile(weight[:, : FORMATS[name].row_bytes(256)], length // 256)
        return f"gemv, {character}", sizes, inputs

    return {"op": "gemv", "weight_format": name, "data_type": rng.choice(["fp16", "bf16", "fp32"])}, draw


def _rows(rng, _):
    function = rng.choice(["softmax", "log_softmax", "rmsnorm", "layernorm", None, None])
    fields = {"op": "reduce", "function": function} if function else {"op": "rope"}

    def draw(op, config, numbers):
        length = 4 * _length(rng, 1024)
        sizes = {"length": length, "rows": 2**14 // length} if function else {"seqlen": _length(rng, 64)}
        inputs = op.sample_inputs(config, numbers, **sizes)
        if rng.random() < 0.5:
            first = inputs["x" if function else "q"]
            first[...] = degenerate(numbers, first.shape, first.dtype)
        return fields["op"], sizes, inputs

    return fields | {"data_type": rng.choice(["fp16", "bf16", "fp32"])}, draw


def of_one_config(seed, target, count):
    rng = random.Random(seed)
    config, draw = [_attention, _attention, _gemv, _attention, _attention, _attention, _rows][seed % 7](
        rng, seed
    )
    dispatcher, margins = setup_dispatcher(config, target), []
    for number in range(count):
        group, sizes, inputs = draw(dispatcher.op, dispatcher.config, np.random.default_rng([seed, number]))
        outputs = dispatcher.run(**inputs, check="off").outputs.values()
        margins.append(
            margin(dispatcher, inputs, outputs, group, f"{seed}/{number} {target} {config} {sizes}")
        )
    return margins


def report(pool, options):
    each = min(_CALLS_OF_A_CONFIG, math.ceil(options.calls / 28))
    counts = [min(each, options.calls - done) for done in range(0, options.calls, each)]
    targets = [options.targets[seed % len(options.targets)] for seed in range(len(counts))]
    margins = chain.from_iterable(pool.map(of_one_config, range(len(counts)), targets, counts))
    return summarise("Random calls", sorted(margins))
