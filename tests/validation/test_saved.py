"""The saved file, and `compare`."""

import json
import pickle
import struct
import zlib
from pathlib import Path

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher import InputError, validate
from dispatcher.validation import compare
from dispatcher.validation.elements import MAX_KEPT
from tests.validation.helpers import scale_suite

DATA = Path(__file__).with_name("data")
SUITE = scale_suite(sweep={"rows": [20, 1000]})
FIRST_LINE = b"dispatcher-validation 2\n"
START = len(FIRST_LINE) + 21


@pytest.fixture(scope="module")
def folder(tmp_path_factory, lab_plugin):
    folder = tmp_path_factory.mktemp("saved")
    validate(SUITE, "lab:good", save=folder / "good", workers=1)
    validate(SUITE, "lab:close", save=folder / "clöse [1].npz", check="sample", workers=1)
    validate(SUITE, ["lab:wrong", "lab:picky"], save=folder / "wrong", cases="*=20*", workers=1)
    return folder


def frames_of(path):
    data, frames = path.read_bytes()[START:], []
    while data:
        (length,) = struct.unpack_from("<I", data)
        frames.append(msgpack.unpackb(data[8 : 8 + length]))
        data = data[8 + length :]
    return frames


def write_frames(path, frames):
    data = b"".join(
        struct.pack("<II", len(body), zlib.crc32(body)) + body for body in map(msgpack.packb, frames)
    )
    path.write_bytes(FIRST_LINE + b"%020d\n" % (START + len(data)) + data)
    return path


def test_files_agree_over_the_elements_that_both_kept(folder, cli):
    result = cli("compare", folder / "good", folder / "clöse [1].npz", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["targets"]) == (0, ["good: lab:good", "clöse [1].npz: lab:close"])
    for case in report["cases"]:
        (pair,) = case["comparisons"]
        assert pair["max_ratio"] == pytest.approx(0.25, abs=0.01)
        assert pair["elements"] > 0
    assert [device["details"] for device in report["devices"].values()] == [{"driver": "7.1"}] * 2
    assert [case.comparisons[0].elements for case in compare(*[folder / "good"] * 2).cases] == [480, MAX_KEPT]


def test_a_file_from_an_h100_agrees_with_the_emulator_today(tmp_path, no_workers):
    """It fails if an op's sample inputs change, which would also part users from their saved files."""
    stored = DATA / "h100-v1.validation"
    cases = [frame["case"] for frame in frames_of(stored)[1:]]
    names = [case["name"] for case in cases if case["config"]["op"] != "fmha"]
    validate("quick", "emu:gfx942", cases=names, save=tmp_path / "emu", workers=1)
    report = compare(stored, tmp_path / "emu")
    assert report.summary == "9 passed, 1 absent, 4 of 4 pairs of targets agree"
    h100 = next(iter(report.devices.values()))
    assert (h100.name, h100.compiler, h100.details["driver"]) == (
        "NVIDIA H100 80GB HBM3",
        "NVRTC 13.0",
        "CUDA 13.0",
    )


def test_a_case_whose_sample_inputs_have_changed_asks_for_a_new_run(tmp_path):
    stored = DATA / "h100-v1.validation"
    assert compare(stored, stored).summary.startswith("10 passed, 5 of 5 pairs of targets agree")
    validate("quick", "emu:gfx942", cases=["paged decoding"], save=tmp_path / "emu", workers=1)
    with pytest.raises(
        InputError, match=r"'paged decoding': its sample inputs have changed.* new run .*h100-v1"
    ):
        compare(tmp_path / "emu", stored)


def test_a_version_1_file_with_faults_gives_the_same_json():
    stored = DATA / "faults-v1.validation"
    report = compare(stored, stored).to_json()
    (case,) = report["cases"]
    good, wrong, picky, moody = case["outcomes"][:4]
    assert [each["status"] for each in (good, wrong, picky, moody)] == [
        "passed",
        "failed",
        "unsupported",
        "error",
    ]
    assert (wrong["worst_index"], wrong["heat_map"]["cells"][0]) == ([15, 4], "00003333")
    fields = [
        (report, "passed summary counts suite targets total cases devices notes seconds"),
        (case, "number name config sizes seed digest outcomes comparisons"),
        (good, "target status message device variant time_ms max_abs max_ratio coverage heat_map command"),
        (case["comparisons"][0], "first second passed identical elements max_abs max_ratio worst_output"),
    ]
    assert all(set(names.split()) <= table.keys() for table, names in fields)


def test_a_version_1_heat_map_is_drawn(tmp_path):
    compare(*[DATA / "faults-v1.validation"] * 2, html=tmp_path / "page")
    assert '<path class="level3" d="M4 0H8v1H4' in (tmp_path / "page").read_text()


def test_what_version_1_skipped_for_want_of_a_bound_is_inconclusive():
    softmax, overflow = compare(*[DATA / "unbounded-v1.validation"] * 2).cases
    assert [case.outcomes[0].status for case in (softmax, overflow)] == ["passed", "inconclusive"]
    assert overflow.outcomes[0].message.startswith("no element has a finite error bound")


def test_version_2_files_open_whole_and_compare_with_version_1():
    report = compare(DATA / "h100-v1.validation", DATA / "emu-v2.validation")
    assert (report.passed, report.summary) == (True, "6 passed, 4 absent, 1 of 1 pairs of targets agree")
    report = compare(*[DATA / "gaps-v2.validation"] * 2)
    assert report.counts == {"passed": 2, "inconclusive": 2}
    assert report.gaps[0].endswith("a GPU is left out (dusty: no driver. Install it.)")


def test_a_wrong_machine_is_pointed_at(folder, cli, tmp_path):
    result = cli("compare", folder / "good", folder / "wrong", "--html", tmp_path / "page")
    assert result.exit_code == 1
    assert "failed: scale (rows=20) on wrong: lab:wrong" in result.stdout
    assert "absent" in result.stdout
    assert "at y[11, 5]" in (tmp_path / "page").read_text()


def test_outputs_that_each_passed_at_home_can_still_differ(folder, tmp_path):
    frames = frames_of(folder / "good")
    values = frames[1]["elements"]["values"]["lab:good"]["y"]
    values["data"] = values["data"][:100] + struct.pack("<f", 1e6) + values["data"][104:]
    report = compare(folder / "good", write_frames(tmp_path / "other", frames))
    assert report.counts == {"passed": 4}
    assert not report.passed
    assert [pair.worst_index for case in report.cases for pair in case.disagreements] == [(1, 1)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:10], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[: START + 8 + struct.unpack_from("<I", data, START)[0]], "is truncated"),
        (lambda data: data.replace(b" 2\n", b" 3\n", 1), "newer format version 3"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line ends were converted"),
        (lambda data: pickle.dumps({"cases": []}), "is not a saved validation"),
        (lambda data: b'{"passed": true}', "is not a saved validation"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(folder, cli, tmp_path, change, cause):
    (tmp_path / "bad").write_bytes(change((folder / "good").read_bytes()))
    result = cli("compare", folder / "good", tmp_path / "bad")
    assert result.exit_code == 2
    assert cause in result.stderr
    assert str(tmp_path / "bad") in result.stderr


def test_a_record_that_was_being_written_is_ignored(folder, tmp_path):
    (tmp_path / "torn").write_bytes((folder / "good").read_bytes() + b"\x40\x00\x00\x00half a rec")
    assert compare(folder / "clöse [1].npz", tmp_path / "torn").passed


@pytest.mark.parametrize("frames", [3, 2], ids=["whole", "made midway"])
def test_a_copy_proves_nothing(folder, cli, tmp_path, frames):
    copy = write_frames(tmp_path / "copy", frames_of(folder / "good")[:frames])
    result = cli("compare", folder / "good", folder / "clöse [1].npz", copy)
    assert result.exit_code == 1
    assert "good and copy are copies of one run" in result.stdout
    assert not compare(copy, copy).passed


def test_an_interrupted_run_fails_and_a_whole_one_of_fewer_cases_passes(folder, cli, tmp_path, no_workers):
    def interrupt(report):
        if report.cases:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        validate(SUITE, "lab:good", save=tmp_path / "cut", workers=1, progress=interrupt)
    result = cli("compare", folder / "good", tmp_path / "cut", "--junit", tmp_path / "junit")
    assert result.exit_code == 1
    assert "cut was interrupted after 1 of 2 cases" in (tmp_path / "junit").read_text()

    validate(SUITE, "lab:good", save=tmp_path / "fewer", workers=1, cases="*=20*")
    assert cli("compare", folder / "good", tmp_path / "fewer").exit_code == 0


@pytest.mark.parametrize(
    ("suite", "cause"),
    [
        (SUITE | {"seed": 1}, "different inputs for case 'scale (rows=20)': seed is 0 and 1"),
        (scale_suite(config={"op": "scale", "factor": 3}, sweep={"rows": [20]}), "factor is 2 and 3"),
        (scale_suite("other"), "no case in common"),
    ],
)
def test_files_of_different_inputs_are_refused(folder, cli, tmp_path, suite, cause, no_workers):
    validate(suite, "lab:good", save=tmp_path / "other", workers=1)
    result = cli("compare", folder / "good", tmp_path / "other")
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_report_never_overwrites_a_compared_file(folder):
    with pytest.raises(InputError, match="named twice"):
        compare(folder / "good", folder / "wrong", html=folder / "wrong")


def places(value):
    """Every (container, key) in a frame, but for the insides of heat maps' rows."""
    for key in list(value) if isinstance(value, dict) else range(min(len(value), 2)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


ODD = [None, 0, -1, 2**63, float("nan"), float("inf"), "", "O", "V4", "U1", "i4,(", "uint8", b"", b"\xff" * 4]


@settings(max_examples=200)
@given(st.data())
def test_fuzzed_records_with_right_checksums_give_a_report_or_a_refusal(folder, data):
    frames = frames_of(folder / "wrong")
    container, key = data.draw(st.sampled_from(list(places(frames))))
    replacement = data.draw(st.sampled_from([*ODD, [], {}, [-1], [[]], [2**62, 2**62], ...]))
    if replacement is ...:
        del container[key]
    else:
        container[key] = replacement
    try:
        report = compare(
            folder / "wrong", write_frames(folder / "fuzzed", frames), html="/dev/null", junit="/dev/null"
        )
    except InputError as error:
        assert "fuzzed" in str(error)
    else:
        assert not json.loads(json.dumps(report.to_json(), allow_nan=False))["passed"]
