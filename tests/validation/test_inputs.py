import json
import shlex

import numpy as np
import pytest
from pydantic import ValidationError
from safetensors.numpy import save, save_file

from dispatcher import FmhaKernelConfig, InputError, validate
from dispatcher.core.call.request import Tensors
from dispatcher.validation import compare
from dispatcher.validation.suite import Suite
from tests.core.conftest import remote  # noqa: F401
from tests.support import LAYER12, shifted, to_host
from tests.validation.helpers import events, scale_suite

X = np.arange(40 * 24, dtype=np.float32).reshape(40, 24)
Q = np.random.default_rng(0).standard_normal((1, 2, 5, 64)).astype(np.float16)
QKV = {"q": Q, "k": Q, "v": Q}
FMHA = FmhaKernelConfig(hdim_q=64)


def test_own_inputs_get_all_that_other_cases_get(tmp_path, cli, no_workers):
    np.savez(tmp_path / "x.npz", X=X, notes=X)
    (tmp_path / "suite.json").write_text(json.dumps(scale_suite(inputs="x.npz")))
    outputs = {name: tmp_path / name for name in ("save", "html", "junit")}
    report = validate(tmp_path / "suite.json", ["lab:good", "lab:wrong"], **outputs)

    good, wrong = report.cases[0].outcomes
    assert (good.status, wrong.status, wrong.worst_index) == ("passed", "failed", (11, 5))
    assert str(2 * int(X[11, 5])) in wrong.message
    assert report.notes == ["Not used from x.npz: notes"]
    assert "float32[40, 24]" in outputs["html"].read_text()
    assert "y[11, 5]" in outputs["junit"].read_text()
    assert cli(*shlex.split(wrong.command)[1:]).exit_code == 1

    def saved(name, x):
        report = validate(scale_suite(inputs={"x": x}), "lab:wrong", save=tmp_path / name)
        assert report.cases[0].outcomes[0].command is None
        return tmp_path / name

    both = compare(outputs["save"], saved("same", np.asfortranarray(X)))
    assert [pair.identical for pair in both.cases[0].comparisons] == [False, True]
    assert both.notes == report.notes
    other = X.copy()
    other[39, 23] += 1
    with pytest.raises(InputError, match=r"different inputs for case 'scale': x is 'float32\[40, 24\] #"):
        compare(outputs["save"], saved("other", other))


def test_a_real_layer_with_renamed_tensors_and_a_swept_number(target):
    inputs = {"file": LAYER12, "x": "norm_in", "weight": "norm_weight"}
    config = {"op": "reduce", "function": "rmsnorm", "data_type": "bf16"}
    report = validate(
        [{"config": config, "inputs": inputs, "sweep": {"eps": [1e-5, 0.5]}}], target, workers=1
    )
    assert report.passed, report.summary
    assert [case.inputs["eps"] for case in report.cases] == [1e-5, 0.5]
    assert report.cases[0].digest != report.cases[1].digest


@pytest.mark.parametrize("where", ["emu:gfx942", "remote:0"])
def test_tensors_reach_the_device_as_they_lay(remote, where):  # noqa: F811
    fused = np.concatenate([Q, 2 * Q], -1)
    bias = np.broadcast_to(Q[0, 0, :1, :5], (1, 2, 5, 5))
    given = {"q": shifted(Q), "k": fused[..., 64:], "v": Q[:, ::-1], "bias": bias, "scale": np.float32(0.5)}
    (case,) = Suite([{"config": FMHA, "inputs": given}])
    laid_out = case.inputs.laid_out(FMHA, where)

    assert laid_out.pop("scale") == 0.5
    assert case.inputs.values["bias"].size == 5
    for name, tensor in laid_out.items():
        before, after = (Tensors([name], [each]) for each in (given[name], tensor))
        assert after.described == before.described
        assert after.device_of(name) is (remote if where == "remote:0" else None)
        assert np.array_equal(to_host(tensor), given[name])


def layouts(version=1, **q):
    text = json.dumps({"version": version, "layouts": {"q": {"shape": Q.shape, "strides": [1] * 4} | q}})
    return save(QKV, {"dispatcher_inputs": text})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (save(QKV)[:-7], "cut short"),
        (save({"q": Q, "key": Q, "v": Q}), "has no tensor 'k'; it has key, q, v"),
        (save(QKV | {"k": Q[..., :32].copy()}), "k has shape (1, 2, 5, 32)"),
        (save(QKV | {"v": Q.astype(np.float32)}), "v has dtype float32"),
        (save(QKV | {"seqlens_k": np.int32([6])}), "seqlens_k[0] is 6"),
        (layouts(version=2), "upgrade kernel-dispatcher"),
        (layouts(strides=[1]), "is damaged"),
        (layouts(shape=[1, 2, 6, 64]), "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_told_before_anything_runs(tmp_path, cli, log, data, message):
    if data is not None:
        (tmp_path / "in.safetensors").write_bytes(data)
    last = {"name": "mine", "config": {"op": "fmha", "hdim_q": 64}, "inputs": "in.safetensors"}
    (tmp_path / "suite.json").write_text(json.dumps({"case": [*scale_suite()["case"], last]}))
    result = cli("validate", tmp_path / "suite.json", "--target=lab:good")
    assert result.exit_code == 2
    assert all(part in result.stderr for part in ("case 'mine'", "in.safetensors", message))
    assert not events(log)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"inputs": QKV, "sizes": {"batch": 1}}, "both inputs and sizes"),
        ({"inputs": QKV, "sweep": {"batch": [1]}}, "no argument 'batch'"),
        ({"inputs": QKV | {"scale": 1}, "sweep": {"scale": [2]}}, "scale is both fixed and swept"),
        ({"inputs": QKV | {"scael": 1}}, "did you mean 'scale'"),
        ({"inputs": QKV | {"mask": "causal"}}, "a field of the config"),
        ({"inputs": {}}, "q is missing"),
        ({"inputs": [Q, Q, Q]}, "inputs is a list"),
        ({"inputs": {"file": 3}}, "expected a path"),
    ],
)
def test_bad_inputs_in_memory(entry, message):
    with pytest.raises((InputError, ValidationError), match=message):
        Suite([{"config": FMHA, **entry}])


def test_no_report_replaces_a_file_of_inputs(tmp_path):
    save_file({"x": X}, path := tmp_path / "x.safetensors")
    with pytest.raises(InputError, match="the input"):
        validate(scale_suite(inputs=path), "lab:good", save=path)


def test_inputs_that_give_only_nan_prove_nothing(no_workers):
    for x, status in ((np.where(X, X, np.nan), "passed"), (X * np.nan, "inconclusive")):
        assert validate(scale_suite(inputs={"x": x}), "lab:good").counts == {status: 1}


def test_an_entry_that_is_not_of_numbers_is_named(tmp_path):
    np.savez(tmp_path / "q.npz", **QKV, bias=None)
    with pytest.raises(InputError, match="not of numbers in 'bias'"):
        Suite([{"config": FMHA, "inputs": tmp_path / "q.npz"}])
