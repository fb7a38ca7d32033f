"""Faults in the real kernels get their cause or their place, no wrong cause, and a quick smallest case."""

import html
import re
from dataclasses import dataclass, field
from xml.etree import ElementTree

import numpy as np
import pytest

from dispatcher import MismatchError, register_plugin, setup_dispatcher, validate
from dispatcher.core.config.loading import load_config
from dispatcher.core.plugins import registry as registries
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import hookimpl
from dispatcher.validation import compare
from tests.support import planted

TARGET = "emu:gfx942"
FMHA, ROPE = {"op": "fmha", "hdim_q": 64}, {"op": "rope", "hdim": 64}
MASKED, EIGHT_HEADS = FMHA | {"mask": "bottom_right"}, {"nhead_q": 8, "nhead_k": 4}


@dataclass
class Fault:
    config: dict
    change: tuple
    """The variant, a file, and old and new text there."""
    sizes: dict = field(default_factory=dict)
    cause: str | None = None
    """Words of the one cause that may be named."""
    shown: tuple = ()
    """Words of the place, or of the sanitizer's finding."""


def in_fmha(file, old, new):
    return "fmha/mfma", file if "/" in file else f"fmha/common/{file}", old, new


def in_epilogue(old, new):
    return in_fmha("fmha/forward/epilogue.h", old, new)


def in_rope(old, new):
    return "rope/portable", "rope/rope.cpp", old, new


FAULTS = {
    "other pairing": Fault(
        ROPE | {"style": "half"}, in_rope("kHalfSplit", "false"), cause="style interleaved"
    ),
    "unwritten tokens": Fault(
        ROPE,
        in_rope("batch >= p.batches", "batch >= p.batches || token >= 32"),
        shown=("q_out is unwritten", "only the last 5 tokens, from 32"),
    ),
    "one key too many": Fault(
        MASKED, in_fmha("sequences.h", "window_right + 1", "window_right + 2"), cause="one key too many"
    ),
    "off by one in a tile": Fault(
        MASKED, in_fmha("scores.h", "is_below(step, end)", "step <= end"), cause="one key too many"
    ),
    "keys past the end": Fault(
        FMHA,
        in_fmha("scores.h", "first_key + Scores::kColumns > unmasked.end", "false"),
        cause="keys past the end",
    ),
    "other diagonal": Fault(MASKED, in_fmha("sequences.h", "p.top_left ?", "true ?"), cause="top_left"),
    "fixed scale": Fault(
        FMHA,
        in_fmha("fmha/forward/portable.cpp", "update(own.to_exponent", "update(kLog2e / 8"),
        {"scale": 0.2},
        cause="scale is ignored",
    ),
    "no bias": Fault(
        FMHA, in_fmha("scores.h", "score += term;", ""), {"bias": True}, cause="bias is ignored"
    ),
    "wrong KV head": Fault(
        FMHA, in_fmha("tensors.h", "kv_head(p, work) *", "0 *"), EIGHT_HEADS, cause="wrong KV head: the first"
    ),
    "V by rows": Fault(
        FMHA | {"vlayout": "c"},
        in_fmha(
            "tensors.h",
            "return tile_of_keys<kHeadV, kByColumn, kEarly>(p, work, p.v, p.v_strides, p.v_aligned,",
            "const i64 by_rows[] = {p.v_strides[kBatch], p.v_strides[kHead], kHeadV, 1};\n"
            "return tile_of_keys<kHeadV, kByColumn, kEarly>(p, work, p.v, by_rows, false,",
        ),
        cause="V is read in the other layout",
    ),
    "no zero point": Fault(
        {"op": "gemv"},
        ("gemv/dot", "gemv/common.h", "affine<kWeightZero>(p, row)", "0."),
        {"m": 3},
        cause="weight_zero_point is ignored",
    ),
    "codes not lowered": Fault(
        {"op": "gemv", "weight_format": "q4_0"},
        ("gemv/matrix", "formats/small_blocks.h", "kOffset ? 0 : 8", "0"),
        cause="the zero point of q4_0 is dropped",
    ),
    "a head's last tile": Fault(
        FMHA,
        in_epilogue(
            "= denominator.reciprocal()",
            "= to.row.head == 5 && to.row.token >= 64 ? 1 : denominator.reciprocal()",
        ),
        EIGHT_HEADS | {"seqlen_q": 100},
        shown=("only head 5", "only the last 36 queries"),
    ),
    "one lane's columns": Fault(
        FMHA,
        in_fmha(
            "tile/global.h",
            "slot, i + e + 1) * factor",
            "slot, i + e + (Sums::first_column() % 8 || e)) * factor",
        ),
        shown=("only every eighth column, from 1",),
    ),
    "no rescaling": Fault(
        MASKED | {"mask": "top_left"},
        in_fmha("tile/softmax.h", "(output.scale_row(slot, factors[slot]), ...)", ""),
        shown=("scattered queries, from 64 to 136",),
    ),
    "no barrier": Fault(
        {"op": "reduce", "function": "rmsnorm"},
        ("reduce/portable", "reduce/team.h", "sync_block();", ""),
        {"length": 8192},
        shown=("is a barrier missing?", "at reduce/team.h:"),
    ),
}


class Planted:
    def __init__(self, *names):
        self.changes = {name.replace(" ", "-").replace("'", ""): FAULTS[name].change for name in names}

    @hookimpl
    def dispatcher_variants(self):
        variants = [planted(*change) for change in self.changes.values()]
        for variant, name in zip(variants, self.changes, strict=True):
            variant.name, variant.rank = name, lambda call, arch: -9
        return variants


def case_of(name):
    fault, (variant,) = FAULTS[name], Planted(name).dispatcher_variants()
    return {"name": name, "config": fault.config, "sizes": fault.sizes, "variant": variant.name}


@pytest.fixture
def sanitizing(monkeypatch):
    monkeypatch.delenv("DISPATCHER_EMU_SANITIZE")


@pytest.mark.usefixtures("sanitizing")
@pytest.mark.one_in(len(FAULTS))
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_explained_and_shrunk(name, monkeypatch, tmp_path):
    fault, files = FAULTS[name], {kind: tmp_path / kind for kind in ("html", "junit", "save")}
    monkeypatch.setattr(registries, "_registry", None)
    register_plugin(Planted(name))
    (outcome,) = validate([case_of(name)], TARGET, shrink=True, workers=1, **files).cases[0].outcomes

    found = outcome.diagnosis
    assert [bool(fault.cause) and fault.cause in cause for cause in found.causes] == [True] * bool(
        fault.cause
    )
    assert all(words in outcome.message for words in fault.shown)
    assert found.sanitizer.startswith("unwritten" if name == "no barrier" else "found no")
    page = html.unescape(files["html"].read_text())
    assert all(line in page for _, text in found.entries() for line in text.splitlines())
    assert outcome.message in ElementTree.parse(files["junit"]).find(".//failure").text

    config = load_config(outcome.smallest.config)
    work = registry().op(config.op).sample_work(config, np.random.default_rng(0), **outcome.smallest.sizes)
    assert work.emulator_seconds < 0.1
    stored = compare(files["save"], files["save"]).cases[0].outcomes[0]
    assert stored.diagnosis == found


@pytest.mark.usefixtures("sanitizing")
def test_run_sanitizes_a_failure_and_leaves_the_tensors_as_the_first_run_did():
    stray = in_rope("store_streaming(to,", "store_streaming(at.token == 36 ? to + p.hdim : to,")
    rope = setup_dispatcher(ROPE, TARGET, planted(*stray))
    buffer = np.random.default_rng(0).standard_normal((1, 38, 1, 64)).astype(np.float16)
    once = buffer.copy()
    rope(once[:, :37], inplace=True)
    with pytest.raises(MismatchError, match=r"only token 36;.*\nsanitizer: out-of-bounds(.*\n)+.*rope.cpp:"):
        rope.run(buffer[:, :37], inplace=True)
    assert np.array_equal(buffer, once)


@pytest.mark.sweep
@pytest.mark.usefixtures("sanitizing")
def test_a_wild_access_on_the_emulator_gets_its_line(monkeypatch):
    wild = Fault(ROPE, in_rope("store_streaming(to,", "store_streaming(to + (i64(1) << 50),"))
    monkeypatch.setitem(FAULTS, "wild", wild)
    monkeypatch.setattr(registries, "_registry", None)
    register_plugin(Planted("wild"))
    (outcome,) = validate([case_of("wild")], TARGET, workers=1).cases[0].outcomes
    assert outcome.status == "error"
    assert re.search(r"\nsanitizer: out-of-bounds(.*\n)+.*rope.cpp:", outcome.message)
