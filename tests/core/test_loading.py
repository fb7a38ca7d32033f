"""Configs as people type and save them."""

import json
import pickle
import tomllib
from typing import Literal

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from dispatcher import FmhaKernelConfig, GemvConfig, InputError, ReduceConfig, RopeConfig
from dispatcher.core.config.documents import MAX_NESTING, parse_document, read_document
from dispatcher.core.config.loading import load_config
from dispatcher.plugin import OpConfig
from dispatcher.support.resources import CONFIG_DIR

FIELDS = {"op": "fmha", "data_type": "bf16", "hdim_q": 64, "vlayout": "c", "mask": "top_left", "lse": True}
CONFIG = FmhaKernelConfig(**FIELDS)
TOML = "# größe\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in FIELDS.items())
JSON = json.dumps(FIELDS, indent=1)


def load(folder, data, name="config.toml"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config(folder / name)


def test_every_kind_of_source_gives_the_model(tmp_path):
    class Foreign:
        def as_dispatcher_config(self):
            return FIELDS

    assert load_config(CONFIG) is CONFIG
    assert load_config(FIELDS) == load_config(Foreign()) == CONFIG
    assert load(tmp_path, TOML) == load(tmp_path, JSON, "c.JSON") == load(tmp_path, JSON, "c.txt") == CONFIG
    assert load_config(str(tmp_path / "c.txt")) == CONFIG


@pytest.mark.parametrize("path", sorted(CONFIG_DIR.glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_config_loads(path):
    assert load_config(path).op == tomllib.loads(path.read_text())["op"]


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \t\n\n", "\u00a0\n"])
def test_encodings_and_line_ends(tmp_path, text, encoding, line_end):
    assert load(tmp_path, text.replace("\n", line_end).encode(encoding)) == CONFIG


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
@pytest.mark.parametrize("change", [str.upper, str.title, lambda text: text.replace("_", "-")])
def test_letter_case_and_hyphens(tmp_path, text, change):
    assert load(tmp_path, change(text)) == CONFIG


def test_json_may_have_comments_and_a_last_comma(tmp_path):
    assert load(tmp_path, "// for layer 3\n" + JSON.replace("\n}", ",\n}")) == CONFIG
    assert load(tmp_path, "/* it's [for\n layer 3 */" + JSON.replace("true", "True /* // */")) == CONFIG


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
def test_text_beyond_ascii_keeps_its_letters(tmp_path, encoding):
    fields = {"name": "größe \u2013 5 µs" if encoding == "cp1252" else "注ñ 1 \U0001f600"}
    for escaped in (False, True):
        (tmp_path / "suite").write_text(json.dumps(fields, ensure_ascii=escaped), encoding)
        assert read_document(tmp_path / "suite") == fields


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[
            ({"data_type": word}, FmhaKernelConfig(data_type="fp16"))
            for word in ("float16", " HALF ", "\uff46\uff5016")
        ],
        ({"Data Type": "BFloat16"}, FmhaKernelConfig(data_type="bf16")),
        *[({"vlayout": word}, FmhaKernelConfig(vlayout="c")) for word in ("col", "Column", "column-major")],
        ({"v_layout": "row", "mask": "None"}, FmhaKernelConfig(vlayout="r", mask="no")),
        ({"mask": "Bottom Right", "lse": " Yes"}, FmhaKernelConfig(mask="bottom_right", lse=True)),
        ({"HDIM_Q": " 64 ", "target": " EMU : GFX942"}, FmhaKernelConfig(hdim_q=64, target="emu:gfx942")),
        ({"style": "HALF", "data_type": "half"}, RopeConfig(style="half", data_type="fp16")),
        (
            {"weight_format": "Q4_K", "data_type": "float32"},
            GemvConfig(weight_format="q4_k", data_type="fp32"),
        ),
        ({"function": "RMS Norm"}, ReduceConfig(function="rmsnorm")),
    ],
)
def test_the_usual_spellings(typed, meant):
    assert load_config({" Op": meant.op.upper(), **typed}) == meant


def test_a_librarys_own_type_is_a_data_type():
    torch = pytest.importorskip("torch")
    for name, kinds in {
        "fp16": (np.float16, np.dtype("f2"), torch.half),
        "bf16": (ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), torch.bfloat16),
        "fp32": (np.float32, torch.float),
    }.items():
        assert {RopeConfig(data_type=kind).data_type for kind in kinds} == {name}
    for kind, message in ((float, "ambiguous"), (torch.float64, "'float64' is a data type that is not")):
        with pytest.raises(ValidationError, match=message):
            RopeConfig(data_type=kind)


@pytest.mark.parametrize(
    "update", [{"mask": "casual"}, {"hdim_q": 999}, {"window_left": 3}, {"dropout": 0.1}], ids=str
)
def test_a_changed_copy_is_checked_like_a_new_config(update):
    with pytest.raises(ValidationError):
        FmhaKernelConfig().model_copy(update=update)


def test_a_changed_copy_keeps_what_was_given_and_derives_the_rest():
    copied = FmhaKernelConfig(lse=True).model_copy(update={"hdim_q": 64, "data_type": "bfloat16"})
    assert copied == FmhaKernelConfig(lse=True, hdim_q=64, hdim_v=64, data_type="bf16")
    assert FmhaKernelConfig(hdim_v=32).model_copy(update={"hdim_q": 64}).hdim_v == 32


def test_a_plugins_config_is_read_the_same_way():
    class Blur(OpConfig):
        op: Literal["blur"] = "blur"
        edge_mode: Literal["Clamp", "wrap_around"] | None = None
        data_type: Literal["float16", "float32"] = "float32"
        label: str = ""

    typed = Blur.model_validate({"Edge-Mode": "clamp", "DATA_TYPE": "half", "label": "Half"})
    assert (typed.edge_mode, typed.data_type, typed.label) == ("Clamp", "float16", "Half")
    with pytest.raises(ValidationError, match="did you mean 'wrap_around'"):
        Blur(edge_mode="wrap_arond")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('op = "fmha"\nvlayuot = "c"', "did you mean 'vlayout'"),
        ('op = "fmha"\nmask = "casual"', "did you mean 'causal'"),
        ('op = "fmha"\ndata_type = "flaot16"', "did you mean 'fp16'"),
        ('op = "fmha"\nvlayout = "colum"', "did you mean 'c'"),
        ('op = "rop"', "did you mean 'rope'"),
        ("hdim_q = 64", "expected one of: .*fmha"),
        ('op = "rope"\ndata_type = "float"', "ambiguous: it is 32 bits in C"),
        ('op = "rope"\ndata_type = 16', "ambiguous: both fp16 and bf16"),
        ('op = "fmha"\nmask = true', "unknown value True"),
        ('op = "fmha"\nhdim_q = 64\nHDIM_Q = 32', "given twice, as 'hdim_q' and 'HDIM_Q'"),
        ('op = "rope"\nhdim = true', "should be a number"),
        ('op = "fmha"\nhdim_q = 64.5', "fractional part"),
        ('op = "fmha"\nhdim_q = "64; system(0)"', "valid integer"),
        ('op = "fmha"\nmask_mod = "os.system"', "callable"),
        ('op = "reduce"\nfunction = "lambda x: x"', "expected one of: softmax"),
    ],
)
def test_a_wrong_field_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(ValidationError, match=message) as caught:
        load(tmp_path, text)
    assert str(tmp_path / "config.toml") in str(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "is empty"),
        ("op = fmha", r"(?s)line 1.*Text needs quotes"),
        ("op = \u201cfmha\u201d", "straight quotes"),
        ('{"op": "fmha", "lse": true, "lse": false}', 'Duplicate key "lse"'),
        ('{"op": "fmha"\n"lse": true}', "not valid JSON.*line 2"),
        ("hdim = " + "9" * 5000, "not valid TOML"),
        ("op = 0x" + "9" * 5000, "more than 1000 digits"),
        (TOML.encode("utf-16")[:-1], "not valid TOML"),
        (pickle.dumps(FIELDS), "not a text file"),
        ("a = " + "[" * (MAX_NESTING + 1) + "]" * (MAX_NESTING + 1), "nested deeper"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_file_that_cannot_be_parsed(tmp_path, data, message):
    with pytest.raises(InputError, match=message) as caught:
        load(tmp_path, data)
    assert str(tmp_path / "config.toml") in str(caught.value)


@pytest.mark.parametrize("source", [None, 3, FmhaKernelConfig, "no/such.toml", ".", "nul\x00"])
def test_something_else_is_an_input_error(source):
    with pytest.raises(InputError, match=r"expected a config model|cannot read|neither a file"):
        load_config(source)


PIECES = [
    '"',
    "'",
    '"""',
    "'''",
    "\\",
    "#",
    "\n",
    " ",
    "True",
    "[[[[[[[[[",
    "]",
    "{",
    "}",
    ".",
    ",",
    "=",
    "a",
    "1",
]
FRAGMENTS = st.lists(st.sampled_from([*PIECES, "\u00a0", "//"]), max_size=8).map("".join)


@settings(max_examples=600)
@given(st.sampled_from(['"', "'", '"""', "'''", ""]), FRAGMENTS, FRAGMENTS)
def test_fuzzed_toml_that_is_valid_keeps_its_meaning(quote, first, second):
    text = f"x = [{quote}{first}{quote}, 'True', \"[True\u00a0\"] #{second}"
    try:
        meant = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        meant = None
    try:
        read = parse_document(text, "fuzzed")
    except InputError:
        assert meant is None
    else:
        assert meant in (None, read)


@settings(max_examples=300)
@given(
    st.sampled_from([TOML, JSON]),
    st.integers(0, len(TOML)),
    st.integers(0, 6),
    st.binary(max_size=4) | FRAGMENTS.map(str.encode),
)
def test_a_fuzzed_file_is_read_or_refused(tmp_path, text, at, dropped, inserted):
    data = text.encode()
    try:
        config = load(tmp_path, data[:at] + inserted + data[at + dropped :])
    except (InputError, ValidationError) as error:
        assert "config.toml" in str(error)
    else:
        assert load_config(config.model_dump()) == config


def test_a_shipped_config_is_found_by_its_name():
    assert load_config("Reduce-Softmax").function == "softmax"


@pytest.mark.parametrize("fields", [{"window_left": "4.000"}, {"hdim_q": np.True_}, {"softcap": np.True_}])
def test_what_only_looks_like_a_number_is_refused(fields):
    with pytest.raises(ValidationError, match="number"):
        load_config({"op": "fmha", "mask": "causal", **fields})
