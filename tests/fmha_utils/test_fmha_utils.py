import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dispatcher import FmhaKernelConfig as NativeConfig
from dispatcher import InputError, UnsupportedError, setup_dispatcher
from dispatcher.core.plugins.gpus import Gpus
from dispatcher.core.plugins.targets import get_device
from dispatcher.fmha_utils import (
    FmhaKernelConfig,
    FmhaKernelSpec,
    FmhaProblem,
    FmhaRegistry,
    FmhaValidator,
    cpu_attention_bwd,
    cpu_attention_fwd,
    cpu_attention_fwd_with_intermediates,
    detect_gpu_arch,
    hardware,
    runner,
    setup_fmha_dispatcher,
    setup_multiple_fmha_dispatchers,
    spec_to_config,
)
from dispatcher.ops.common.attention.dropout import kept
from tests.support import planted

PROBLEM = FmhaProblem(batch=1, nhead_q=4, nhead_k=2, seqlen_q=70, seqlen_k=88, hdim_q=64, hdim_v=64)
Q, K, V = (
    np.random.default_rng(seed).standard_normal(shape, np.float32)
    for seed, shape in enumerate([PROBLEM.q_shape(), PROBLEM.k_shape(), PROBLEM.v_shape()])
)


@pytest.fixture(autouse=True)
def on_the_emulator(monkeypatch):
    monkeypatch.setenv("DISPATCHER_TARGET", "emu:gfx942")


def config(**fields):
    """With `lse`, so that attention's own tests have compiled the same kernels."""
    return FmhaKernelConfig(**{"hdim_q": 64, "hdim_v": 64, "lse": True, "gfx_arch": "gfx942"} | fields)


def runner_of(**fields):
    setup = setup_fmha_dispatcher(config(**fields))
    assert setup.success, setup.error
    return setup.runner


def assert_right(result, mask_type=0):
    assert result.success and result.check.passed, result.error
    assert FmhaValidator(atol=2e-2).check(
        result.output, cpu_attention_fwd(Q, K, V, PROBLEM.scale, mask_type)
    )[0]


@pytest.mark.parametrize("vlayout", ["r", "c"])
def test_both_v_layouts_run(monkeypatch, target, vlayout):
    monkeypatch.setenv("DISPATCHER_TARGET", target)
    v = V if vlayout == "r" else V.swapaxes(2, 3).copy()
    result = runner_of(vlayout=vlayout).run(Q, K, v, PROBLEM)
    assert_right(result)
    assert (result.output.dtype, result.lse.shape) == (np.float16, (1, 4, 70))
    assert np.isnan(result.tflops) if target.startswith("emu") else result.tflops > 0


def test_bf16_comes_back_as_float32():
    result = runner_of(data_type="bf16", mask="causal", lse=False).run(Q, K, V, PROBLEM, data_type="bf16")
    assert_right(result, mask_type=1)
    assert (result.output.dtype, result.lse) == (np.float32, None)


def test_mask_type_adds_to_a_config_with_no_mask():
    plain = runner_of()
    for mask_type in (0, 1, 2):
        assert_right(plain.run(Q, K, V, PROBLEM, mask_type, window_left=-1), mask_type)
    plain.cleanup()
    assert_right(plain.run(Q, K, V, PROBLEM))


def test_features_get_their_data_from_run():
    operands = {"alibi_slopes": np.float32([0.1, 0.2, 0.3, 0.4]), "sinks": np.float32([4, 3, 2, 1])}
    result = runner_of().run(
        Q, K, V, PROBLEM, 2, 2, has_logits=1, logits_soft_cap=2, window_left=9, **operands
    )
    native = setup_dispatcher(NativeConfig(hdim_q=64, mask="bottom_right", window_left=9, softcap=2))
    assert native.verify(result.output, *(x.astype(np.float16) for x in (Q, K, V)), **operands).passed


@pytest.mark.parametrize(
    ("fields", "changes", "message"),
    [
        ({"mask": "bottom_right"}, {"mask_type": 1}, "mask_type means 'top_left' and the config's mask is"),
        ({"mask": "bottom_right"}, {"mask_type": 0}, "mask_type means 'no'"),
        ({}, {"mask_type": 3}, "mask_type is 3; expected 0"),
        ({}, {"window_left": 5}, "mask is 'no'"),
        ({}, {"dropout_p": 0.1}, "the config has no dropout"),
        ({}, {"bias_type": 1}, "expected the argument bias"),
        ({}, {"bias_type": 7}, "bias_type is 7"),
        ({"bias": "alibi"}, {}, "expected the argument alibi_slopes"),
        ({"logits": True}, {}, "expected the argument logits_soft_cap"),
        ({"sink": True}, {}, "expected the argument sinks"),
        ({"mode": "group"}, {}, "expected the argument cu_seqlens_q"),
        ({"paged_kv": True}, {}, "expected the argument block_table"),
        ({}, {"data_type": "bf16"}, "data_type is 'bf16'; expected 'fp16'"),
        ({}, {"is_v_rowmajor": 0}, "is_v_rowmajor is 0; expected 1"),
        ({}, {"api_family": "appendkv"}, "api_family is 'appendkv'"),
        ({}, {"num_split": 2}, "did you mean 'num_splits'"),
        ({}, {"prob": replace(PROBLEM, seqlen_k=80)}, "seqlen_k = 80, and the tensors have 88"),
        ({}, {"V": V.swapaxes(2, 3)}, "v has shape (1, 2, 64, 88)"),
        ({}, {"Q": Q * 1e6}, "within the range of float16"),
        ({}, {"K": K * 1j}, "K is an array of complex64"),
        ({}, {"K": None}, "K is a NoneType"),
    ],
)
def test_what_cannot_be_honoured_is_returned(fields, changes, message):
    result = runner_of(**fields).run(**{"Q": Q, "K": K, "V": V, "prob": PROBLEM} | changes)
    assert not result.success and result.output is None and message in result.error


def test_float32():
    result = runner_of(data_type="fp32").run(Q, K, V, PROBLEM)
    assert FmhaValidator(1e-5, 1e-6).check(result.output, cpu_attention_fwd(Q, K, V, PROBLEM.scale))[0]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("family", ["bwd_dq_dk_dv", "bwd_dot_do_o"])
def test_a_backward_config(family):
    out, weights = cpu_attention_fwd_with_intermediates(Q, K, V, PROBLEM.scale)
    lse, dout = runner_of().run(Q, K, V, PROBLEM).lse, Q[:, ::-1]
    backward = runner_of(family=family, tile_bwd6=32, dropout_variant="no")
    result = backward.run_bwd(Q, K, V, out, lse, dout, PROBLEM, "fp16", tile_n0=64)
    assert result.success and result.check.passed, result.error
    exact = cpu_attention_bwd(Q, K, V, out, dout, weights, PROBLEM.scale)
    assert all(FmhaValidator().check(*pair)[0] for pair in zip(result.output, exact, strict=True))
    for changes, message in (({"is_store_randval": True}, "is_store_randval"), ({"has_dbias": 1}, "bias")):
        assert message in backward.run_bwd(Q, K, V, out, lse, dout, PROBLEM, **changes).error


def test_both_passes_drop_the_same_weights():
    both, bias = runner_of(dropout=True, mask="bottom_right"), np.zeros((70, 88), np.float32)
    forward = both.run(Q, K, V, PROBLEM)
    b, h, i, j = np.indices((1, 4, 70, 88), sparse=True)
    weights = cpu_attention_fwd_with_intermediates(Q, K, V, PROBLEM.scale)[1] * (j <= i + 18)
    weights *= kept({"dropout_p": 0.2, "dropout_seed": 1}, b, h, i, j) / weights.sum(3, keepdims=True) / 0.8
    assert FmhaValidator().check(forward.output, weights @ V.repeat(2, axis=1))[0]
    assert not np.array_equal(both.run(Q, K, V, PROBLEM, dropout_seed=2).output, forward.output)
    result = both.run_bwd(Q, K, V, forward.output, forward.lse, Q, PROBLEM, has_dbias=True, bias=bias)
    assert FmhaValidator().check(result.output[2], (weights.mT @ Q).reshape(1, 2, 2, 88, 64).sum(2))[0]
    assert result.dbias.shape == bias.shape


def test_a_cap_of_zero_is_no_cap():
    assert runner_of().run(Q, K, V, PROBLEM, logits_soft_cap=0.0).success
    assert "data is missing" in runner_of().run(Q, K, V, PROBLEM, has_logits=1, logits_soft_cap=0.0).error


def test_an_array_in_the_place_of_bias_type_is_a_returned_failure():
    assert "bias_type is array" in runner_of().run(Q, K, V, PROBLEM, 0, np.zeros(3)).error


def test_the_check_runs_under_every_run(monkeypatch):
    faulty = planted(
        "fmha/mfma", "fmha/forward/portable.cpp", "scores = {}, multiply", "scores = {}; if (false) multiply"
    )
    monkeypatch.setattr(runner, "near_tile", lambda native, _: setup_dispatcher(native, variant=faulty))
    result = runner_of().run(Q, K, V, PROBLEM)
    assert not result.success and not result.check.passed and "expected" in result.error


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data_type": "fp8bf16"}, "no fp8"),
        ({"dropout_variant": "dropout_wg16_storerandval"}, "no kernel stores its random values"),
        ({"family": "fwd_appendkv"}, "family is 'fwd_appendkv'"),
        ({"qscale": "pertensor"}, "qscale is 'pertensor'"),
        ({"rope": "inter"}, "RopeConfig"),
        ({"mask": "generic"}, "mask is 'generic'"),
        ({"hdim_q": 512}, "hdim_q"),
        ({"vlayout": "x"}, "vlayout"),
    ],
)
def test_what_is_lacking_fails_at_set_up(fields, message):
    setup = setup_fmha_dispatcher(config(**fields))
    assert (setup.success, setup.runner) == (False, None) and message in setup.error


def test_many_configs_keep_their_order(tmp_path, capsys):
    configs = [config(tile_m0=64), config(rope="inter"), config(), "fp16"]
    progress = []
    setups = setup_multiple_fmha_dispatchers(
        configs, tmp_path, verbose=True, progress_callback=lambda *step: progress.append(step)
    )
    assert [(setup.config, setup.success) for setup in setups] == list(
        zip(configs, [1, 0, 1, 0], strict=True)
    )
    assert progress == [("compile", done, 4) for done in (1, 2, 3, 4)]
    assert capsys.readouterr().out.count("built in") == 2
    for setup in setups[::2]:
        assert Path(setup.library_path).parent == tmp_path
        assert len(list(Path(setup.library_path).iterdir())) == setup.runner.kernel_count > 0
        assert_right(setup.runner.run(Q, K, V, PROBLEM))


def test_an_output_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    setup = setup_fmha_dispatcher(config(), tmp_path / "file")
    assert not setup.success and str(tmp_path) in setup.error


def test_a_pool_of_processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (setup,) = setup_multiple_fmha_dispatchers([config()], executor=pool)
    assert_right(setup.runner.run(Q, K, V, PROBLEM))


def test_registry_of_specs():
    registry = FmhaRegistry(name="sweep")
    assert registry.build() == []
    for tile in (64, 128):
        registry.register_kernel(replace(spec_to_config(FmhaKernelSpec("a", 64, tile_m0=tile)), lse=True))
    setups = registry.build(max_workers=2)
    assert len(registry) == 2 and [setup.config.tile for setup in setups] == [
        (m, 128, 32, 64, 32, 64) for m in (64, 128)
    ]
    assert_right(setups[1].runner.run(Q, K, V, PROBLEM))


def test_tuning_fields_are_kept():
    tuned = config(pipeline="qr", wave_m1=2, warp_k2=8, pad_s=False)
    assert (tuned.wave, tuned.warp[-1], tuned.padding) == ((4, 1, 1, 2, 1, 1, 1, 1, 1), 8, (0, 1, 1, 1))
    described = json.loads(tuned.to_codegen_json())
    assert (described["arch"], described["signature"]["hdim_v"]) == ("gfx942", 64)
    assert described["algorithm"]["wave"] == list(tuned.wave)
    assert len({tuned.name, config().name, config(vlayout="c").name, config(mask="causal").name}) == 4


def test_setup_dispatcher_takes_this_config():
    expected = NativeConfig(hdim_q=64, mask="top_left", lse=True, target="emu:gfx942")
    assert setup_dispatcher(config(mask="causal")).config == expected
    backward = setup_dispatcher(
        config(family="bwd_dq_dk_dv", dropout_variant="dropout_wg16", dbias=True)
    ).config
    assert (backward.op, backward.dropout, backward.bias_grad) == ("fmha_bwd", True, True)
    for lacking in ({"logits": True}, {"bias": "alibi"}, {"bias": "bias"}, {"sink": True}):
        with pytest.raises(UnsupportedError):
            setup_dispatcher(config(**lacking))


def test_gfx_arch_selects_the_target(monkeypatch):
    monkeypatch.delenv("DISPATCHER_TARGET")
    monkeypatch.setattr(hardware, "_gpus", Gpus)
    assert (detect_gpu_arch(), detect_gpu_arch("gfx950"), FmhaKernelConfig().gfx_arch) == (
        "gfx942",
        "gfx950",
        "gfx942",
    )
    with pytest.warns(RuntimeWarning, match="no sm_80 GPU"):
        assert runner_of(gfx_arch="sm_80").target == "emu:sm_80"
    assert "did you mean" in setup_fmha_dispatcher(config(gfx_arch="gfx924")).error
    monkeypatch.setattr(hardware, "_gpus", lambda: Gpus(unusable=["cuda: no CuPy. Install it."]))
    assert "present but unusable. cuda: no CuPy" in setup_fmha_dispatcher(config()).error


def test_the_target_is_read_as_people_type_it(monkeypatch):
    monkeypatch.setenv("DISPATCHER_TARGET", " EMU:GFX942")
    assert runner_of().target == "emu:gfx942"


def test_the_detected_gpu_is_the_default(monkeypatch, gpu_target):
    monkeypatch.delenv("DISPATCHER_TARGET")
    device = get_device(gpu_target)
    assert detect_gpu_arch() == device.arch.name
    assert runner_of(gfx_arch=detect_gpu_arch()).target == device.target


@pytest.mark.parametrize("mask", [0, 1, 2])
@pytest.mark.parametrize("keys", [0, 30, 88])
def test_cpu_attention_agrees_with_the_reference(mask, keys):
    q, k, v = (x.astype(np.float16) for x in (Q, K[:, :, :keys], V[:, :, :keys, :8]))
    native = setup_dispatcher(
        NativeConfig(hdim_q=64, hdim_v=8, mask=("no", "top_left", "bottom_right")[mask])
    )
    out = cpu_attention_fwd(q, k, v, 0.2, mask)
    assert out.dtype == np.float32
    np.testing.assert_allclose(out, native.reference(q, k, v, scale=0.2), atol=1e-6)


def test_the_cpu_helpers_agree_with_autograd():
    torch = pytest.importorskip("torch")
    v, dout = V[..., :8], Q[:, ::-1, :, :8].copy()
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (Q, K, v)]
    theirs = torch.nn.functional.scaled_dot_product_attention(*tensors, scale=0.2, enable_gqa=True)
    theirs.backward(torch.tensor(dout, dtype=torch.float64))
    out, weights = cpu_attention_fwd_with_intermediates(Q, K, v, 0.2)
    ours = out, *cpu_attention_bwd(Q, K, v, out, dout, weights, 0.2)
    for own, exact in zip(ours, [theirs.detach(), *(x.grad for x in tensors)], strict=True):
        np.testing.assert_allclose(own, exact.numpy().astype(np.float32), atol=1e-5, strict=True)
    with pytest.raises(InputError, match=r"P has shape \(1, 4, 88, 70\)"):
        cpu_attention_bwd(Q, K, v, out, dout, weights.mT, 0.2)


def test_cpu_attention_names_wrong_shapes():
    with pytest.raises(InputError, match="Hk divides Hq"):
        cpu_attention_fwd(Q[:, :3], K, V, 1.0)


def test_the_validator_is_never_loosened():
    reference = np.float32([0, 100])
    assert FmhaValidator().check(np.float32([0, 101]), reference) == (True, 1, pytest.approx(0.01))
    for wrong in ([0.011, 100], [0, 101.1], [np.nan, 100], [[0, 100]]):
        assert not FmhaValidator().check(np.float32(wrong), reference)[0]
    exact = cpu_attention_fwd(Q, K, V, PROBLEM.scale)
    assert not FmhaValidator(1e-5, 1e-5).check(exact.astype(np.float16), exact)[0]
