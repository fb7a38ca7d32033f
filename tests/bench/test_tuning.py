import pytest

from dispatcher import setup_dispatcher
from dispatcher.bench.compiling import precompile
from dispatcher.bench.results import BenchReport, RowResult, Timing
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import compile_cached, get_architecture
from dispatcher.tuning.search import rankings, winners
from tests.bench.fakes import CONFIG, MACHINE


def test_the_fastest_candidate_with_no_objection_wins():
    def result(*times):
        timings = [
            Timing("lopsided", True, microseconds=times[0]),
            Timing("even", True, microseconds=times[1]),
            Timing("spilling", True, microseconds=1, spill_bytes=8),
            Timing("serialized", True, microseconds=2, warnings=["wgmma is serialized"]),
            Timing("partial", True, microseconds=times[2], problem=None if times[2] else "refused"),
            Timing("peer", False, microseconds=6),
        ]
        return RowResult("key", "row", "device", 1e6, 0, timings)

    report = BenchReport(MACHINE, ["key"] * 2, [result(1, 3, 0.1), result(16, 3, None)])
    ranked = rankings(report)["key"]
    assert [each.name for each in ranked] == ["spilling", "serialized", "even", "lopsided", "partial"]
    assert [each.ratio for each in ranked] == pytest.approx([6, 3, 2, 1.5, None])
    assert winners(report) == {"key": "even"}


@pytest.mark.parametrize(
    ("current", "spills", "winner"), [(101, 0, "current"), (103, 0, "other"), (101, 8, "other")]
)
def test_the_current_entry_stays_unless_clearly_beaten(current, spills, winner):
    timings = [
        Timing("current", True, microseconds=current, spill_bytes=spills),
        Timing("other", True, microseconds=100),
    ]
    report = BenchReport(MACHINE, ["key"], [RowResult("key", "row", "device", 1e6, 0, timings)])
    assert winners(report) == {"key": winner}


def test_one_compile_gives_the_account_and_fills_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPATCHER_CACHE_DIR", str(tmp_path))
    arch = get_architecture("sm_90")
    source = setup_dispatcher(CONFIG).kernels(arch)[0].source(arch)
    assert precompile("cuda:0", arch, source, inspect=True).registers > 0

    compiler = registry().backends["cuda"].compiler(arch)
    monkeypatch.setattr(type(compiler), "compile", lambda *_: pytest.fail("compiled again"))
    assert compile_cached(compiler, source).startswith(b"\x7fELF")
