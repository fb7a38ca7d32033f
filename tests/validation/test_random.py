import json
import shlex

import pytest

from dispatcher import InputError, RopeConfig, register_plugin, validate
from dispatcher.core.plugins import registry as registries
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import hookimpl
from dispatcher.validation import compare
from dispatcher.validation.case import set_fields
from dispatcher.validation.drawing import RandomSuite
from dispatcher.validation.shrinking import shrink
from dispatcher.validation.suite import Suite
from tests.support import planted
from tests.validation.helpers import scale_suite


def drawn(count, seed=0, source=None, select=()):
    return list(RandomSuite(source, count, seed, select, None))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("op", ["fmha", "rope", "reduce", "gemv", "kv_append"])
def test_every_field_of_an_op_is_drawn(op):
    count = 60 * len(registry().ops)
    cases = drawn(count, select=[op])
    fields = set(registry().op(op).config_type.model_fields) - {"target"}
    sizes = {name for case in cases for name in registry().op(op).sizes_type(case.config).model_fields}
    assert {name for case in cases for name in set_fields(case.config)} == fields
    assert {name for case in cases for name in case.sizes} == sizes
    assert max(case.work().emulator_seconds for case in cases) <= 0.5
    large = [size for case in cases for size in case.sizes.values() if type(size) is int and size > 14]
    assert sum(size % 16 in (15, 0, 1) for size in large) > 0.6 * len(large)


def test_a_seed_and_a_name_give_a_case_again():
    cases = drawn(10)
    assert len({case.config.op for case in cases}) == len(registry().ops)
    assert drawn(10, select=[cases[7].name]) == [cases[7]]
    assert not {case.key for case in cases if case.sizes} & {case.key for case in drawn(10, seed=1)}
    suite = RandomSuite(None, 10, 0, (), None)
    commands = [suite.arguments(case) for case in cases]
    assert {len(command) for command in commands} == {1, 2}
    for case, command in zip(cases, commands, strict=True):
        if case.as_suite():
            assert [again.key for again in Suite(*command)] == [case.key]
        else:  # It holds a function.
            assert command == [f"--case={case.name}", "--random=10"]


def test_what_a_suite_sets_stays():
    cases = drawn(12, source=[{"config": RopeConfig(hdim=80), "sizes": {"seqlen": 3}}])
    assert {(case.config.hdim, case.sizes["seqlen"]) for case in cases} == {(80, 3)}
    assert len({case.config.style for case in cases}) == 2
    with pytest.raises(InputError, match="their own inputs"):
        drawn(1, source=scale_suite(inputs="x.npz"))
    with pytest.raises(InputError, match="random is int 0"):
        validate(random=0)


LOADED = {"op": "fmha", "data_type": "bf16", "hdim_q": 64, "softcap": 9.0, "vlayout": "r", "lse": True}
SIZES = {"batch": 3, "nhead_q": 6, "bias": True, "nhead_k": 2, "num_splits": 7}
ONES = dict.fromkeys(("batch", "nhead_q", "nhead_k", "seqlen_q", "seqlen_k"), 1)


@pytest.mark.parametrize(
    ("config", "sizes", "fails", "least"),
    [
        ({}, {}, lambda got: got["seqlen_k"] > 100 and got["seqlen_k"] % 64, {"seqlen_k": 101}),
        ({}, {}, lambda got: got["nhead_q"] > got["nhead_k"] > 1, {"nhead_q": 4, "nhead_k": 2}),
        (
            {"mask": "causal"},
            {},
            lambda got: got["mask"] == "causal" and got["seqlen_q"] > 16 and got["lse"],
            {"mask": "causal", "lse": True, "seqlen_q": 17, "seqlen_k": 17},
        ),
        (
            {"mask": "top_left", "window_left": 70, "window_right": 5},
            {},
            lambda got: got["window_left"] and got["seqlen_q"] > got["window_left"] + 1,
            {"mask": "top_left", "window_left": 1, "seqlen_q": 3},
        ),
        (
            {},
            {"seqlens_k": [90, 0, 33]},
            lambda got: 0 in got.get("seqlens_k", ()),
            {"seqlens_k": [0]},
        ),
    ],
)
def test_a_case_shrinks_to_what_its_fault_needs(config, sizes, fails, least):
    (case,) = Suite([{"config": LOADED | config, "sizes": SIZES | sizes}])
    found = shrink(case, lambda case: bool(fails(dict(case.config) | case.extents() | case.sizes)))
    assert set_fields(found.config) | found.sizes == {"op": "fmha", "hdim_q": 64} | ONES | least


class Faulty:
    @hookimpl
    def dispatcher_variants(self):
        variant = planted("rope/portable", "rope/rope.cpp", "(p, batch, token)", "(p, batch, token % 20)")
        variant.name, variant.rank = "faulty", lambda call, arch: 9
        return [variant]


def test_a_fault_in_a_real_kernel_comes_with_its_smallest_case_and_command(monkeypatch, cli, tmp_path):
    monkeypatch.setattr(registries, "_registry", None)
    register_plugin(Faulty())
    suite = [{"config": RopeConfig(layout="bhsd"), "sizes": {"seqlen": 300, "inplace": True}}]
    files = {name: tmp_path / name for name in ("html", "junit")}
    report = validate(suite, "emu:gfx942", shrink=True, workers=1, **files)

    smallest = report.cases[0].outcomes[0].smallest
    assert smallest.config == {"op": "rope"}
    assert smallest.sizes == {"batch": 1, "seqlen": 21, "nhead_q": 1, "nhead_k": 1}
    assert all("seqlen = 21" in file.read_text() for file in files.values())
    again = cli(*shlex.split(smallest.command)[1:], "--json")
    assert json.loads(again.stdout)["cases"][0]["outcomes"][0]["message"].startswith(smallest.message)


def test_a_trial_that_goes_wrong_in_another_way_is_not_the_fault(cli):
    # With under four columns this device raises an error.
    result = cli("validate", json.dumps(scale_suite(sizes={"columns": 9})), "--target=lab:hole", "--shrink")
    assert result.exit_code == 1
    assert 'The smallest that still fails: op = "scale", columns = 4' in result.stdout


def test_require_all_fails_an_unsupported_case_here_and_in_compare(cli, tmp_path, no_workers):
    words = ["validate", json.dumps(scale_suite(sweep={"rows": [40, 41]})), "--target=lab:picky"]
    assert cli(*words, "--save", tmp_path / "lax").exit_code == 0
    strict = cli(*words, "--require-all", "--save", tmp_path / "strict", "--junit", tmp_path / "junit")
    assert strict.exit_code == 1
    assert "all are required, and 1 unsupported on lab:picky" in (tmp_path / "junit").read_text()
    assert compare(tmp_path / "lax", tmp_path / "strict").gaps == [
        "all are required, and 1 unsupported on strict: lab:picky"
    ]
