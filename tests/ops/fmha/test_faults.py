"""The check can fail: it rejects each fault that is planted in the real kernel source."""

import pytest

from dispatcher import MismatchError, setup_dispatcher
from tests.ops.fmha.engine import EMULATED
from tests.ops.fmha.inputs import sample
from tests.support import planted

MFMA, MMA = EMULATED
WINDOW = {"mask": "bottom_right", "window_left": 100}


def fault(name, engines, file, old, new, fields=None, sizes=None):
    return [
        pytest.param(engine, (file, old, new), fields or {}, sizes or {}, id=f"{name}-{engine.target}")
        for engine in engines
    ]


FAULTS = [
    *fault("no swap of A and B", [MFMA], "arch/matrix_mfma.h", "mfma<T>(c, b, a)", "mfma<T>(c, a, b)"),
    *fault("wrong lane", [MFMA], "arch/matrix_mfma.h", "lane_id() % kSize", "(lane_id() ^ 1) % kSize"),
    *fault("wrong lane", [MMA], "arch/matrix_mma.h", "lane_id() / 8 % 2 * 8", "lane_id() / 16 * 8"),
    *fault("one key too many", EMULATED, "fmha/sequences.h", "window_right + 1", "window_right + 2", WINDOW),
    *fault("one key too few", [MMA], "fmha/sequences.h", "window_right + 1", "window_right", WINDOW),
    *fault("short window", [MFMA], "fmha/sequences.h", "- p.window_left", "- p.window_left + 1", WINDOW),
    *fault(
        "dropped last key",
        EMULATED,
        "fmha/sequences.h",
        "+ 1, sequence.seqlen_k)",
        "+ 1, sequence.seqlen_k - 1)",
    ),
    *fault("missing rescale", EMULATED, "fmha/softmax.h", "value *= factor[slot];", ""),
    # V is square here, so that the wrong reads stay inside it.
    *fault(
        "V in the other layout",
        EMULATED,
        "fmha/sources.h",
        "keys, strides[kColumn], strides[kToken], aligned",
        "keys, strides[kToken], strides[kColumn], false",
        {"vlayout": "c"},
        {"seqlen_k": 64},
    ),
    *fault(
        "Q and K ignored", EMULATED, "fmha/portable.cpp", "Unit::multiply(scores[s][n], query[s], key)", ""
    ),
    *fault("wrong KV head", EMULATED, "fmha/sources.h", "kv_head(p, work) *", "(kv_head(p, work) ^ 1) *"),
    *fault(
        "unwritten row",
        EMULATED,
        "fmha/epilogue.h",
        "valid = is_real",
        "valid = row.token != 77 && is_real",
    ),
    *fault("LSE in base 2", [MMA], "fmha/total.h", "fast_log2(sum), kLn2", "fast_log2(sum), 1.f"),
    *fault(
        "parts weigh the same",
        [MMA],
        "fmha/merge.cpp",
        "load<Total>(p.part_totals + 2 * part)",
        "{0.f, 1.f}",
        {},
        {"num_splits": 2},
    ),
    *fault(
        "a sink in each part",
        [MFMA],
        "fmha/softmax.h",
        "work.split == 0",
        "true",
        {},
        {"num_splits": 2, "sinks": True},
    ),
]


@pytest.mark.parametrize(("engine", "change", "fields", "sizes"), FAULTS)
def test_a_planted_fault_is_rejected(engine, change, fields, sizes):
    sound = engine.setup(**fields)
    inputs = sample(sound.config, batch=1, **sizes)
    assert sound.run(**inputs).check.passed
    faulty = setup_dispatcher(sound.config, engine.target, planted(engine.portable, *change))
    for check in ("full", "sample"):
        with pytest.raises(MismatchError) as caught:
            faulty.run(**inputs, check=check, seed=0)
        assert caught.value.result.check.max_ratio > 10


@pytest.mark.parametrize("engine", EMULATED, ids=str)
@pytest.mark.parametrize(
    "sizes", [{"bias": "bool", "sinks": True}, {"page_size": 16, "num_splits": 3}], ids=str
)
def test_ordinary_rows_are_not_recomputed(engine, sizes):
    """That would be slow, and could hide a fault of the tiles."""
    config = engine.setup(**WINDOW).config
    faulty = planted(engine.portable, "fmha/recompute.h", "plain.values[i] * total.reciprocal()", "7.f")
    assert setup_dispatcher(config, engine.target, faulty).run(**sample(config, batch=1, **sizes)).check
