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
    *fault("one key too many", EMULATED, "fmha/work.h", "window_right + 1", "window_right + 2", WINDOW),
    *fault("one key too few", [MMA], "fmha/work.h", "window_right + 1", "window_right", WINDOW),
    *fault("short window", [MFMA], "fmha/work.h", "- p.window_left", "- p.window_left + 1", WINDOW),
    *fault("dropped last key", EMULATED, "fmha/work.h", "+ 1, work.seqlen_k)", "+ 1, work.seqlen_k - 1)"),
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
    *fault("LSE in base 2", [MMA], "fmha/softmax.h", "fast_log2(whole), kLn2", "fast_log2(whole), 1.f"),
    *fault("parts weigh the same", [MMA], "fmha/merge.cpp", "p.part_lse[part]", "0.f", {}, {"num_splits": 2}),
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
