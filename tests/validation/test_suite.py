import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from dispatcher import FmhaKernelConfig, InputError, ReduceConfig, RopeConfig, fn, validate
from dispatcher.core.config.loading import load_config
from dispatcher.core.contract.lenient import summary
from dispatcher.validation.suite import Suite

CLEAN = """
seed = 3
[[case]]
name = "Mixed"
config = { op = "fmha", hdim_q = 64, lse = true }
sizes = { batch = 1, bias = "bool" }
sweep = { data_type = ["fp16", "bf16"], vlayout = ["c"], seqlen_k = [1, 65] }
"""
TYPED = """
Seed = "3"

[[ Cases ]]
NAME = " Mixed\u00a0"
Config = { Op = "FMHA", "HDIM Q" = " 64", LSE = True }
Shapes = { Batch = 1, Bias = "BOOL " }
[Cases.Sweep]
Data-Type = ["Half", "bfloat16"]
VLayout = ["column"]
SEQLEN_K = ["1", 65]
"""


def suite_of(folder, text, encoding="utf-8", **options):
    (folder / "suite.toml").write_bytes(text.encode(encoding))
    return Suite(folder / "suite.toml", **options)


def test_a_sweep_is_the_product_of_config_fields_and_sizes(tmp_path):
    cases = list(suite_of(tmp_path, CLEAN))
    assert [case.name for case in cases] == [
        f"Mixed (data_type={data_type}, vlayout=c, seqlen_k={keys})"
        for data_type in ("fp16", "bf16")
        for keys in (1, 65)
    ]
    assert cases[3].config == FmhaKernelConfig(data_type="bf16", hdim_q=64, vlayout="c", lse=True)
    assert (cases[3].sizes, cases[3].seed) == ({"batch": 1, "bias": "bool", "seqlen_k": 65}, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_as_typed_equals_the_clean_one(tmp_path, encoding):
    assert list(suite_of(tmp_path, TYPED.replace("\n", "\r\n"), encoding)) == list(suite_of(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("op", "typed", "clean"),
    [
        ("fmha", {"scale": "0.5"}, {"scale": 0.5}),
        ("fmha", {"scale": " 1E-1"}, {"scale": 0.1}),
        ("fmha", {"Bias": "FP32"}, {"bias": "float32"}),
        ("fmha", {"SeqLenQ": 3, "NHeadK": "1"}, {"seqlen_q": 3, "nhead_k": 1}),
        ("fmha", {"seqlens_k": ["1", 2]}, {"seqlens_k": [1, 2]}),
        ("gemv", {"XType": "i8", "weight-type": "U8"}, {"x_type": "int8", "weight_type": "uint8"}),
        ("rope", {"angles": "Inv-Freq"}, {"angles": "inv_freq"}),
    ],
)
def test_sizes_as_typed_equal_the_clean_ones_fixed_or_swept(op, typed, clean):
    def cases(sizes):
        sweep = {name: [value] for name, value in sizes.items()}
        return list(Suite([{"config": {"op": op}, "sizes": sizes}, {"config": {"op": op}, "sweep": sweep}]))

    assert cases(typed) == cases(clean)
    assert [case.sizes for case in cases(typed)] == [clean, clean]


def test_a_large_sweep_reads_each_of_its_configs_once(monkeypatch):
    loaded = []
    monkeypatch.setattr(
        "dispatcher.validation.suite.load_config", lambda it: loaded.append(it) or load_config(it)
    )
    sweep = {"seqlen_q": list(range(100)), "hdim_q": [32, 64]}
    assert len(Suite([{"config": {"op": "fmha"}, "sweep": sweep}]).names) == 200
    assert len(loaded) == 2


def test_a_shipped_config_is_a_suite_of_one_case():
    suite = Suite("rope_fp16")
    (case,) = suite
    assert suite.arguments(case) == ["rope_fp16", "--case=rope 1"]


def test_a_config_file_is_found_beside_the_suite_and_can_be_swept(tmp_path):
    (tmp_path / "base.json").write_text(
        '{"op": "fmha", "hdim_q": 64, "mask": "causal", "target": "EMU:SM_80"}'
    )
    suite = suite_of(tmp_path, '[[case]]\nconfig = "base.json"\nsweep = { hdim_q = [32], variant = ["MMA"] }')
    (case,) = suite
    assert (case.config.hdim_v, case.config.mask, case.variant) == (32, "causal", "mma")
    assert suite.targets == ["emu:sm_80"]


@pytest.mark.parametrize(
    ("select", "count"), [("Mixed", 4), ("*bf16*", 2), ("Mixed (data_type=fp16, vlayout=c, seqlen_k=1)", 1)]
)
def test_cases_are_selected_by_name_or_pattern(tmp_path, select, count):
    suite = suite_of(tmp_path, CLEAN, select=[select])
    assert len(suite) == len(list(suite)) == count


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sweep", "swep", "did you mean 'sweep'"),
        ("hdim_q", "hdim_k", "case 'Mixed': hdim_k: unknown field; did you mean 'hdim_"),
        ('"bf16"', '"bf61"', "did you mean 'bf16'"),
        ("seqlen_k", "seqlne_k", "did you mean 'seqlen_k'"),
        ("batch = 1", "hdim_v = 1", "hdim_v is no size, but a field of the config"),
        ("batch = 1", "nhead_q = 1, NHeadQ = 1", "nhead_q is given twice"),
        ("[1, 65]", "[]", "case 1: sweep.seqlen_k: List should have at least 1 item"),
        ("seed = 3", "seed = -3\n[[case]]", "suite.toml: seed: Input should be greater"),
        ("data_type", "data_typ", "did you mean 'data_type', a field of the config"),
        ("[1, 65]", "[1, -65]", "seqlen_k: Input should be greater than or equal to 0, not -65"),
        ("[1, 65]", "65", "valid list"),
        ("[1, 65]", "[1, 1]", "two cases are named"),
        ("batch", "seqlen_k", "seqlen_k is both fixed and swept"),
        ("batch = 1", "batch = 1, Batch = 2", "batch is given twice"),
        ('"fmha"', '"fmah"', "did you mean 'fmha'"),
        ("[[case]]", '[[case]]\nvariant = "mfm"', "did you mean 'mfma'"),
        ("lse = true", 'score_mod = "lambda s, *_: s"', "score_mod: Input should be callable"),
        (CLEAN, "hdim_q = 64", "op: Field required"),
        (CLEAN, "seed = 1", "case: Field required"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, message):
    with pytest.raises((InputError, ValidationError)) as caught:
        suite_of(tmp_path, CLEAN.replace(old, new))
    text = summary(caught.value) if isinstance(caught.value, ValidationError) else str(caught.value)
    assert message in text
    assert str(tmp_path / "suite.toml") in text


WORDS = [
    "op",
    "fmha",
    "rope",
    "gemv",
    "reduce",
    "function",
    "softmax",
    "seed",
    "variant",
    "config",
    "batch",
    "target",
]
WORDS += ["seqlens_k", "bias", "angles", "x_type", "hdim_q", "name", "sizes", "sweep", "", "\x00", "a/b"]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, True, -1, 0, 2, 2**70, 0.5, float("nan")]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=4,
)
TABLES = st.dictionaries(
    st.sampled_from(WORDS), VALUES | st.lists(VALUES, min_size=1, max_size=2), max_size=2
)


@settings(max_examples=200)
@given(
    st.fixed_dictionaries(
        {"config": st.sampled_from([{"op": "fmha"}, {"op": "rope"}, {"op": "gemv"}, "rope_fp16"]) | VALUES},
        optional={"sizes": TABLES, "sweep": TABLES, "name": VALUES},
    )
)
def test_a_fuzzed_case_is_read_or_refused(entry):
    try:
        suite = Suite(json.dumps({"case": [entry]}))
    except (InputError, ValidationError):
        return
    assert len(list(suite)) == len(suite) > 0


@pytest.mark.parametrize("name", ["quick", "thorough"])
def test_a_shipped_suite_has_every_op(name):
    assert {case.config.op for case in Suite(name)} == {
        "fmha",
        "fmha_bwd",
        "rope",
        "kv_append",
        "gemv",
        "reduce",
        "reduce_bwd",
        "dequantize",
    }


@pytest.mark.parametrize("step", [3, pytest.param(1, marks=pytest.mark.sweep)])
def test_the_default_suite_passes_as_both_vendors(step):
    report = validate(targets=["emu:gfx942", "emu:sm_80"], cases=list(Suite("quick").names)[::step])
    assert report.counts == {"passed": 2 * report.total}
    assert [len(case.comparisons) for case in report.cases] == [1] * report.total
    assert report.passed
    assert all(device.compiler for device in report.devices.values())


def test_the_thorough_suite_passes(gpu_target):
    report = validate("thorough", [gpu_target])
    assert [(case.name, case.outcomes[0].message) for case in report.cases if case.faults] == []
    assert report.counts == {"passed": report.total}
    assert all(case.outcomes[0].time_ms > 0 for case in report.cases)


def test_a_config_with_a_python_function_reaches_the_workers():
    config = ReduceConfig(function=lambda x: fn.sum(x * x))
    assert validate([config], "emu:gfx942", workers=1).passed


@pytest.mark.parametrize("name", ["rope_fp16.toml", "mine.toml"])
def test_a_missing_config_file_is_not_taken_from_the_package_or_another_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text('op = "rope"')
    (tmp_path / "suites").mkdir()
    (tmp_path / "suites" / "suite.toml").write_text(f'[[case]]\nconfig = "{name}"')
    with pytest.raises(InputError, match=f"cannot read suites/{name}"):
        Suite("suites/suite.toml")


def test_a_models_target_is_read_as_people_type_it():
    (case,) = Suite([{"config": RopeConfig(target="EMU:SM_80"), "sweep": {"hdim": [64]}}])
    assert (case.config.target, case.config.hdim) == ("emu:sm_80", 64)
