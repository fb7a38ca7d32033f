"""`dispatcher tune` on a user's calls, and what later processes make of its file."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dispatcher import InputError, capture, kernel, setup_dispatcher
from dispatcher.authoring.scripts import one_kernel_in
from dispatcher.bench.gpu import infinity_cache_bytes
from dispatcher.bench.measure import set_count
from dispatcher.bench.trials import Trials
from dispatcher.cli.arguments import parse_sizes
from dispatcher.core.call.request import Request
from dispatcher.core.call.winners import digests_of, scope_of, stored_winners
from dispatcher.core.config.loading import load_config
from dispatcher.core.config.tuning_file import Winner, read_winners, store_winner
from dispatcher.core.contract.steering import SteeredVariant, can_launch
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import get_device
from dispatcher.errors import MismatchError
from dispatcher.tuning import climb
from dispatcher.validation.case import Case
from tests.bench.fakes import FakeGpu
from tests.tuning.fakes import BROKEN, CRASHING, HANGING, TARGET, WRONG, FakeJob, script

STORED = Path(__file__).parents[1] / "data" / "stored" / "tuning-v1.json"
ROPE = ("rope_fp16", "--size", "seqlen=24")


def rope(target=TARGET, config="rope_fp16", **sizes):
    dispatcher = setup_dispatcher(config, target)
    return dispatcher, dispatcher.op.sample_inputs(
        dispatcher.config, np.random.default_rng(0), **{"seqlen": 24} | sizes
    )


def explained(dispatcher, inputs):
    return dispatcher.explain(**inputs)


def is_tuned(explanation):
    assert ("256 threads" in explanation) == explanation.tuning.startswith("the winner in")
    return "256 threads" in explanation


@pytest.fixture
def tuned(file):
    """The sample's winner, as if found with today's source and compiler."""
    (winner,), device = read_winners(STORED), get_device(TARGET)
    sources = digests_of(setup_dispatcher("rope_fp16").kernels(device.arch), device.arch, winner.picks)
    file.parent.mkdir()
    store_winner(file, winner.scope, replace(winner, compiler=device.compiler.name, sources=sources))


def test_the_winner_is_found_stored_and_used_for_calls_like_it(tune, no_workers, file):
    """It differs from the usual choice in both fields."""
    tuned = tune(*ROPE)
    assert "Winner: portable, rope access_bytes=16: threads=256 loads=8" in tuned.output
    assert "it took 1,000.0 us, against 1,250.0 us as shipped" in tuned.output
    assert f"tuning: the winner in {file} (rope access_bytes=16: threads=256 loads=8)" in explained(*rope())
    assert is_tuned(explained(*rope(seqlen=17)))
    assert not any(is_tuned(explained(*rope(**other))) for other in (
        {"seqlen": 33}, {"max_position": 0}, {"target": "emu:gfx942"}, {"config": "rope_llama3"}
    ))  # fmt: skip
    dispatcher, inputs = rope()
    assert dispatcher.run(**inputs).check.passed
    for seqlen, seconds in ((20, 1e-3), (40, 1.25e-3), (21, 1e-3)):  # New shapes of one kind.
        FakeGpu.elapsed = 0
        dispatcher(**rope(seqlen=seqlen)[1])
        assert FakeGpu.elapsed == pytest.approx(seconds)


def test_a_stored_file_still_steers_its_call(tuned):
    """The sample is never rewritten."""
    assert is_tuned(explained(*rope()))


def test_explain_claims_no_winner_for_a_call_that_reads_another_entry(tuned):
    dispatcher, inputs = rope()
    inputs["q"] = np.pad(inputs["q"], [(0, 0)] * 3 + [(1, 0)])[..., 1:]
    explanation = dispatcher.explain(**inputs)
    assert not is_tuned(explanation) and "does not suit this call" in explanation.tuning


def test_prepare_loads_the_winner_and_off_turns_it_off(tuned, monkeypatch):
    loaded = []
    monkeypatch.setattr(
        "dispatcher.core.call.dispatcher.load_kernels", lambda _, kernels, __: loaded.extend(kernels)
    )
    dispatcher, inputs = rope(seqlen=3)
    dispatcher.prepare(**inputs)
    assert {(256, 8), (128, 4)} <= {(each.threads, each.constants["kHeads"]) for each in loaded}
    monkeypatch.setenv("DISPATCHER_TUNING", "off")
    assert explained(*rope()).tuning == "the shipped choices"


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"sources": {"rope": "0" * 16}}, "source has changed"),
        ({"picks": {"rope access_bytes=16": {"threads": 256, "loads": 4}}}, "choices were edited"),
        ({"compiler": "NVRTC 1.0"}, "checked with NVRTC 1.0"),
        ({"variant": "gone"}, "no variant gone"),
        ({"picks": {"rope access_bytes=16": {"threads": 256, "loads": "1; evil()"}}}, "no longer has such"),
        ({"picks": {"rope access_bytes=16": {"threads": 256}}}, "no longer has such"),
    ],
)
def test_a_stale_winner_is_passed_over(change, why, tuned, file):
    (winner,) = read_winners(file)
    store_winner(file, winner.scope, replace(winner, **change))
    with pytest.warns(RuntimeWarning, match=f"is stale: .*{why}"):
        explanation = explained(*rope())
    assert not is_tuned(explanation) and why in explanation


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (STORED.read_bytes()[:200], "is damaged, at line"),
        (b"\xff\x00", "is damaged"),
        (b"[]", "is damaged"),
        (STORED.read_bytes().replace(b'"picks"', b'"pigs"'), "damaged, at winners.0.picks"),
        (b'{"dispatcher-tuning": 2}', "has version 2"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_passed_over_and_not_replaced(text, why, file, tune):
    file.parent.mkdir()
    file.write_bytes(text)
    with pytest.warns(RuntimeWarning, match=f"{why}.*using the shipped"):
        assert not is_tuned(explained(*rope()))
    result = tune(*ROPE)
    assert result.exit_code == 2 and "emove it" in result.output
    assert file.read_bytes() == text


@pytest.mark.sweep
def test_the_winners_of_other_gpus_stay(file, tune, no_workers):
    (winner,) = read_winners(STORED)
    other = replace(winner, scope=replace(winner.scope, gpu="another card"))
    file.parent.mkdir()
    store_winner(file, other.scope, other)
    for _ in range(2):
        assert tune(*ROPE).exit_code == 0
    assert [each.scope for each in read_winners(file)] == [other.scope, winner.scope]


@pytest.mark.sweep
def test_a_winner_that_fails_on_ragged_sizes_loses(tune, no_workers, file, monkeypatch):
    sizes, confirm = [], Trials.confirm

    def failing(trials, candidate):
        sizes.append(trials._ragged["q"].shape)
        if "loads=8" in str(candidate):
            raise MismatchError("wrong in the last tile")
        return confirm(trials, candidate)

    monkeypatch.setattr(Trials, "confirm", failing)
    result = tune("rope_fp16", "--size", "seqlen=128", "--size", "batch=1", "--size", "nhead_k=0")
    assert "wrong in the last tile" in result.output and 125 in sizes[0]
    assert [*read_winners(file)[0].picks.values()] != [{"threads": 256, "loads": 8}]


def test_an_interrupt_keeps_what_has_won(tune, no_workers, file, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(climb._Climb, "_next_batch", interrupt)
    result = tune(*ROPE)
    assert result.exit_code == 130 and f"so far are in {file}" in result.output
    assert explained(*rope()).tuning.startswith("the winner")


def test_the_budget_ends_the_search(tune, no_workers, monkeypatch):
    now, glance = [0], Trials.glance
    monkeypatch.setattr(climb, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(Trials, "glance", lambda *given: now.insert(0, now[0] + 3) or glance(*given))
    (case,) = json.loads(tune(*ROPE, "--budget", 12, "--json").stdout)["cases"]
    assert case["passed"] and case["winner"] and not case["complete"]
    assert now[0] <= 12


def twice(path, n=300):
    return setup_dispatcher(one_kernel_in(str(path)), TARGET), {"x": np.ones(n, np.float32)}


def test_a_kernel_with_several_values(tune, no_workers, tmp_path, file):
    path = script(tmp_path, WRONG, BROKEN)
    result = tune(path, "--size", "n=300")
    assert result.exit_code == 0 and "Winner: source, constants: BLOCK=256 MODE=0" in result.output
    assert str(tmp_path) not in file.read_text()
    assert "MODE=1: the check failed" in result.output and "no such mode" in result.output
    path.write_text("# The kernel moves down.\n" + path.read_text())
    dispatcher, inputs = twice(path)
    assert (
        "constants: BLOCK=256 MODE=0" in dispatcher.explain(**inputs)
        and dispatcher.run(**inputs).check.passed
    )
    assert not is_tuned(explained(*twice(path, 301)))
    path.write_text(path.read_text().replace("2 * x[i]", "x[i] + x[i]"))
    with pytest.warns(RuntimeWarning, match="stale"):
        assert not is_tuned(explained(*twice(path)))


@pytest.mark.sweep
def test_a_crash_and_a_hang_cost_only_their_candidates(tune, tmp_path, monkeypatch):
    monkeypatch.setattr(climb, "HANG_SECONDS", 3)
    path = script(tmp_path, CRASHING, HANGING)
    path.write_text(path.read_text().replace("[64, 256]", "256").replace("!= 4", "!= 5"))
    result = tune(path, "--size", "n=300")
    assert result.exit_code == 0, result.output
    assert "MODE=2: the process was killed by signal 9" in result.output and "MODE=3: hung" in result.output
    assert "the shipped one stays, at 1,000.0 us" in result.output


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"T": []}, "has 0 values"),
        ({"T": [1, 2.0]}, "several types"),
        ({"n": [1, 2]}, "decides a tensor's shape"),
        ({"A": range(40), "B": range(40)}, "1600 combinations"),
    ],
)
def test_values_that_cannot_be_tuned(constants, message):
    with pytest.raises(InputError, match=message):
        kernel(
            "__global__ void f() {}",
            signature="(n)->(n)",
            threads=1,
            grid=1,
            constants=constants,
            function="f",
        )(lambda x: x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rope_fp16"], "leaves them open"),
        (["rope", "--size", "batch=1"], "--size is for a config"),
        ([*ROPE, "--only", "x"], "--only is for the sweep"),
        ([*ROPE, "--budget", "0"], "budget is 0"),
        (["rope_fp16", "--size", "batch=0"], "nothing to time"),
    ],
)
def test_mistakes(arguments, message, tune, no_workers, file):
    result = tune(*arguments)
    assert result.exit_code == 2 and message in result.output
    assert not file.exists()


def test_inputs_rotate_beyond_the_infinity_cache():
    gpu = type("MI300X", (), {"l2_bytes": 2**22, "last_cache_bytes": infinity_cache_bytes("gfx942:sramecc+")})
    assert set_count(gpu, 2**24, True) * 2**24 == set_count(gpu, 2**24, False) * 2**24 == 4 * 256 * 2**20
    assert infinity_cache_bytes("NVIDIA H100") == 0


CALLS = {
    "fmha_causal": "batch=1 nhead_q=2 seqlen_q=256",
    "fmha_bwd_causal": "batch=1 nhead_q=2 seqlen_q=128",
    "gemv_q4_k": "n=128 k=512 m=32",
    "gemv_int8": "n=128 k=512",
    "reduce_rmsnorm": "rows=70 length=1024",
    "reduce_rmsnorm_bwd": "rows=70 length=1024",
    "kv_append_fp8": "batch=2",
    "dequantize_q6_k": "n=80",
}


@pytest.mark.sweep
@pytest.mark.parametrize("config", CALLS)
def test_every_op(config, tune, no_workers, monkeypatch):
    monkeypatch.setattr(climb._Climb, "_next_batch", lambda _: [])
    result = tune(config, *(f"--size={size}" for size in CALLS[config].split()), "--json")
    (case,) = json.loads(result.stdout)["cases"]
    assert case["passed"] and len(case["trials"]) == (1 if "dequantize" in config else 2), case


@pytest.mark.parametrize("config", [name for name in CALLS if "dequantize" not in name])
def test_a_later_call_of_every_op_takes_its_winner(config, file):
    """Of the candidates, the first that launches something else. Nothing is compiled."""
    dispatcher, device = setup_dispatcher(config, TARGET), get_device(TARGET)
    sizes = parse_sizes(dispatcher.config, CALLS[config].split())
    inputs = dispatcher.op.sample_inputs(dispatcher.config, np.random.default_rng(0), **sizes)
    file.parent.mkdir()
    file.touch()
    usual = dispatcher.explain(**inputs)
    call = Request(dispatcher.op, dispatcher.config, (), inputs, None).call
    (variant,) = (each for each in registry().variants(call.config.op) if each.name == usual.variant)
    offers = []
    SteeredVariant(variant, offers.append).plan(call, device.arch)
    for picks in ({offer.name: dict(choice)} for offer in offers for choice in offer.choices):
        steered = SteeredVariant(variant, lambda offer, picks=picks: picks.get(offer.name))
        launches = setup_dispatcher(config, TARGET, steered).explain(**inputs).launches
        kernels = [each.kernel for each in steered.plan(call, device.arch).launches] if launches else []
        if kernels and launches != usual.launches and can_launch(kernels, device.arch):
            break
    scope, sources = scope_of(call, device), digests_of(kernels, device.arch, picks)
    store_winner(
        file, scope, Winner(scope, variant.name, picks, variant.name, 1, 2, device.compiler.name, sources)
    )
    stored_winners.cache_clear()
    later = setup_dispatcher(config, TARGET).explain(**inputs)
    assert later.tuning.startswith("the winner in") and later.launches == launches != usual.launches


@pytest.mark.sweep
def test_captured_calls(tune, no_workers, tmp_path):
    gemv = setup_dispatcher("gemv_q4_0", TARGET)
    inputs = gemv.op.sample_inputs(gemv.config, np.random.default_rng(0), n=32)
    inputs["weight"] = gemv.pack(inputs["weight"])
    with capture(tmp_path / "calls"):
        gemv(**inputs)
        rope()[0](**rope()[1])
    result = tune(tmp_path / "calls" / "suite.toml", "--target", TARGET)
    assert result.exit_code == 0 and result.output.count("the fastest of") == 2, result.output
    assert is_tuned(explained(*rope()))


def test_on_a_gpu(gpu_target, invoke, tmp_path, file):
    """Blocks of one thread are so slow that the winner is sure."""
    path = script(tmp_path, WRONG)
    path.write_text(path.read_text().replace("[64, 256]", "[1, 256]"))
    result = invoke("tune", path, "--size", f"n={2**20}", "--target", gpu_target)
    assert result.exit_code == 0 and "Winner: source, constants: BLOCK=256 MODE=0" in result.output
    dispatcher, x = setup_dispatcher(one_kernel_in(str(path)), gpu_target), np.ones(2**20, np.float32)
    assert is_tuned(dispatcher.explain(x)) and dispatcher.run(x).check.passed


def test_attention_is_checked_on_its_sample_and_timed_on_normal_scores():
    case = Case(0, "", load_config("fmha_causal"), {"batch": 1, "nhead_q": 1, "seqlen_q": 64}, None, 0)
    trials = Trials(FakeJob(pickle.dumps(case), TARGET, 0.01, packs=True))
    assert trials._host["k"].astype(np.float32).max() > 14
    assert all(0 < given[name].abs().max() < 6 for given in trials._sets for name in "qk")
