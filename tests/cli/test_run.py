import io
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save, save_file

from dispatcher import InputError, RopeConfig, setup_dispatcher
from dispatcher.cli.arguments import read_values
from dispatcher.cli.tensor_files import write_tensors
from dispatcher.core.tensors.files import TensorFile
from dispatcher.plugin import get_architecture
from tests.support import LAYER12

EMU = ("--target", "emu:gfx942")
Q = np.random.default_rng(0).standard_normal((1, 5, 2, 128)).astype(np.float16)
POSITIONS = np.array([[9, 70000, 3, 1, 0]], np.int32)


@pytest.fixture
def rope(tmp_path):
    (tmp_path / "rope.toml").write_text('op = "rope"')
    return tmp_path / "rope.toml"


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def zipped(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize(
    "words", ["fmha_fp16 --size seqlen_q=262144", "gemv_int8 --size n=8192 --size k=65536 --size m=32768"]
)
def test_hours_on_the_emulator_are_refused_before_any_input_is_made(cli, words):
    result = cli("run", *words.split(), *EMU)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "hours; use a GPU" in result.stderr


def test_numbers_and_architectures_as_people_type_them():
    values = read_values("--set", ["a=.5", "b=-2.", "c=.1e-3", "d=1e-6", "e=.", "f=3"])
    assert values == {"a": 0.5, "b": -2.0, "c": 1e-4, "d": 1e-6, "e": ".", "f": 3}
    assert [get_architecture(name).name for name in (" SM90", "GFX90A")] == ["sm_90", "gfx90a"]


def test_random_inputs_on_several_targets(cli, rope):
    result = cli("run", rope, *EMU, "-t", "EMU:SM_80", "--size", "SeqLen=3", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (0, True)
    assert [(each["target"], each["time_ms"]) for each in report["results"]] == [
        ("emu:gfx942", None),
        ("emu:sm_80", None),
    ]
    assert all(each["check"]["coverage"] == 1 for each in report["results"])


def test_a_real_layer_from_a_file(cli, tmp_path, target, layer12):
    config = tmp_path / "attention.json"
    config.write_text('{"op": "fmha", "data_type": "bfloat16", "hdim_q": 64, "mask": "causal"}')
    result = cli("run", config, "--inputs", LAYER12, "--output", tmp_path / "o.safetensors", "-t", target)
    assert result.exit_code == 0, result.output
    assert "not used: attn_out" in result.stdout
    (output,) = load_file(tmp_path / "o.safetensors").values()
    truth = layer12["attn_out"].astype(np.float64)
    assert np.linalg.norm(output.astype(np.float64) - truth) < 5e-3 * np.linalg.norm(truth)


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (lambda file: np.savez(file, q=np.asfortranarray(Q), positions=POSITIONS), []),
        (lambda file: np.savez(file, q=Q.astype(">f2"), positions=POSITIONS.astype(">i4")), []),
        (lambda file: np.savez_compressed(file, Q=Q, Positions=POSITIONS, inplace=True), ["-t", "emu"]),
        (lambda file: file.write(save({"query": Q, "positions": POSITIONS})), ["--tensor", "q=query"]),
    ],
    ids=["fortran", "big-endian", "compressed", "renamed"],
)
def test_every_form_of_a_file_gives_the_same_output(cli, rope, tmp_path, write, options):
    with (tmp_path / "any name").open("wb") as file:
        write(file)
    result = cli(
        "run", rope, *EMU, *options, "--inputs", tmp_path / "any name", "--output", tmp_path / "o.NPZ"
    )
    assert result.exit_code == 0, result.stderr
    (output,) = np.load(tmp_path / "o.NPZ").values()
    assert np.array_equal(output, setup_dispatcher(RopeConfig(), "emu:gfx942")(Q, positions=POSITIONS))


@pytest.mark.parametrize("name", ["x.npz", "x.safetensors"])
def test_bfloat16_survives_a_file(tmp_path, name):
    tensor = Q.astype(ml_dtypes.bfloat16).transpose(0, 2, 1, 3)
    write_tensors(tmp_path / name, {"x": tensor})
    read = TensorFile(tmp_path / name).read("x")
    assert read.dtype == tensor.dtype and np.array_equal(read, tensor)


def test_fp8_is_read_from_among_other_tensors(tmp_path):
    tensors = {"q": Q, "k": Q.astype(ml_dtypes.float8_e4m3fn), "v": (-Q).astype(ml_dtypes.float8_e4m3fn)}
    save_file(tensors, tmp_path / "in")
    for name, tensor in tensors.items():
        read = TensorFile(tmp_path / "in").read(name)
        assert read.dtype == tensor.dtype and np.array_equal(read, tensor)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


HUGE_HEADER = (
    b"\x93NUMPY\x01\x00\x50\x00"
    + b"{'descr':'<f2','fortran_order':False,'shape':(1000000,1000000)}".ljust(80)
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npz(query=Q, key=Q), "has no tensor 'q'; it has query, key"),
        (npz(**{"Q": Q, "q ": Q}), "has 'Q' and 'q '"),
        (npz(q=Q.astype(np.float32)), "q has dtype float32; expected float16"),
        (npz(q=np.array(["text"])), "q has"),
        (npz(q=np.array([Trap()])), "Object arrays cannot be loaded"),
        (pickle.dumps(Trap()), "pickles are never loaded"),
        (zipped("archive/data.pkl", pickle.dumps(Trap())), "is a PyTorch pickle"),
        (zipped("q.npy", HUGE_HEADER.replace(b"1000000,1000000", b"1000,1000      ")), "cut short"),
        (zipped("q.npy", HUGE_HEADER.replace(b"1000000,1000000", b"9999999,9999999")), "cannot read"),
        (HUGE_HEADER, "is a .npy file"),
        (npz(q=Q)[:-40], "cut short"),
        (save({"q": Q})[:-40], "cut short"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_file_exits_2(cli, rope, tmp_path, data, message):
    (tmp_path / "in").write_bytes(data)
    result = cli("run", rope, *EMU, "--inputs", tmp_path / "in", "--output", tmp_path / "o.npz")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "o.npz").exists()


def test_the_output_never_overwrites_the_inputs(cli, rope, tmp_path):
    save_file({"q": Q}, path := tmp_path / "in.safetensors")
    assert cli("run", rope, *EMU, "--inputs", path, "--output", path).exit_code == 2
    assert np.array_equal(load_file(path)["q"], Q)


@settings(max_examples=300)
@given(st.sampled_from([npz(q=Q[0, 0, :, :4]), save({"q": Q[0, 0, :, :4].copy()})]), st.data())
def test_a_fuzzed_tensor_file_is_read_or_refused(tmp_path, whole, data):
    at, inserted = data.draw(st.integers(0, len(whole))), data.draw(st.binary(min_size=1, max_size=3))
    (tmp_path / "in").write_bytes(whole[:at] + inserted + whole[at + data.draw(st.integers(0, 3)) :])
    try:
        file = TensorFile(tmp_path / "in")
        assert all(file.read(name).nbytes <= 16 for name in file.names)
    except InputError as error:
        assert str(tmp_path / "in") in str(error)
