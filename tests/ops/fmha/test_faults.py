"""The check can fail: it rejects each fault that is planted in the real kernel source."""

import pytest

from dispatcher import MismatchError, setup_dispatcher
from tests.ops.fmha.engine import EMULATED
from tests.ops.fmha.inputs import sample
from tests.support import planted

MFMA, MMA = EMULATED
SEQUENCES, TENSORS = "fmha/common/sequences.h", "fmha/common/tensors.h"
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
    *fault("one key too many", EMULATED, SEQUENCES, "window_right + 1", "window_right + 2", WINDOW),
    *fault("one key too few", [MMA], SEQUENCES, "window_right + 1", "window_right", WINDOW),
    *fault("short window", [MFMA], SEQUENCES, "- p.window_left", "- p.window_left + 1", WINDOW),
    *fault(
        "dropped last key",
        EMULATED,
        SEQUENCES,
        "+ 1, sequence.seqlen_k)",
        "+ 1, sequence.seqlen_k - 1)",
    ),
    *fault("missing rescale", EMULATED, "tile/registers.h", "at(slot, i) *= factor;", ";"),
    *fault(
        "rows of V at the stride of its columns",
        EMULATED,
        TENSORS,
        "kByColumn ? kColumn : kToken",
        "kToken",
        {"vlayout": "c"},
        {"seqlen_k": 67},
    ),
    *fault(
        "Q and K ignored",
        EMULATED,
        "fmha/forward/portable.cpp",
        "scores = {}, multiply",
        "scores = {}; if (false) multiply",
    ),
    *fault("wrong KV head", EMULATED, TENSORS, "kv_head(p, work) *", "(kv_head(p, work) ^ 1) *"),
    *fault(
        "unwritten row",
        EMULATED,
        "fmha/forward/epilogue.h",
        "valid = is_real",
        "valid = to.row.token != 77 && is_real",
    ),
    *fault(
        "a mask for each KV head",
        [MMA],
        "fmha/common/dropout.h",
        "row.head)",
        "work.head)",
        {"dropout": True},
    ),
    *fault("LSE in base 2", [MMA], "tile/softmax.h", "fast_log2(sum), kLn2", "fast_log2(sum), 1.f"),
    *fault(
        "parts weigh the same",
        [MMA],
        "fmha/forward/merge.cpp",
        "load<Denominator>(p.denominators + 2 * part)",
        "{0.f, 1.f}",
        {},
        {"num_splits": 2},
    ),
    *fault(
        "a sink in each part",
        [MFMA],
        "fmha/common/scores.h",
        "work.split == 0",
        "true",
        {},
        {"num_splits": 2, "sinks": True},
    ),
]


@pytest.mark.one_in(2)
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
    faulty = planted(
        engine.portable, "fmha/forward/recompute.h", "sums.values[i] * denominator.reciprocal()", "7.f"
    )
    assert setup_dispatcher(config, engine.target, faulty).run(**sample(config, batch=1, **sizes)).check
