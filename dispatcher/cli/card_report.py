"""One file with a GPU's validation, benchmark and tuning, which its owner can send to a stranger."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dispatcher.bench.request import BenchRequest
from dispatcher.bench.runner import run
from dispatcher.cli.common import conclude, say
from dispatcher.cli.progress import CaseProgress, progress_bar
from dispatcher.cli.tuning import to_json, with_progress
from dispatcher.core.config.tuning_file import VARIABLE
from dispatcher.core.plugins.targets import choose_target, device_for
from dispatcher.errors import DispatcherError, InputError, UnsupportedError
from dispatcher.plugin import nearest
from dispatcher.support.files import Kind, check_destinations, is_stream, whole_file
from dispatcher.support.json_values import jsonable
from dispatcher.support.privacy import scrubber
from dispatcher.tuning.climb import TuneRequest
from dispatcher.validation import Report, validate
from dispatcher.validation.runner import software
from dispatcher.validation.suite import Suite

VERSION = 1
REPORT = Kind.starting("a report on a GPU", rb'\s*\{\s*"dispatcher-report":')
_SUITES = ("quick", "thorough")
_OUTCOME = ("status", "message", "variant", "time_ms", "max_ratio", "coverage")
_FREE_TEXT = ("message", "problem", "summary", "warnings", "details", "compiler")
"""Under these keys is what a runtime, a compiler or a library has said."""

_PREFILL = {"batch": 2, "nhead_q": 16, "nhead_k": 16, "seqlen_q": 4096}
_MATRIX = {"n": 14336, "k": 4096}
TUNED: list[tuple[str, dict[str, int]]] = [
    ("fmha_fp16", _PREFILL),
    ("fmha_causal", _PREFILL),
    ("fmha_fp16", {"batch": 16, "nhead_q": 32, "nhead_k": 8, "seqlen_q": 1, "seqlen_k": 4096}),
    ("fmha_bwd_causal", _PREFILL),
    *(("gemv_q4_k", _MATRIX | {"m": vectors}) for vectors in (1, 64, 2048)),
    ("reduce_rmsnorm", {"rows": 16384, "length": 4096}),
    ("rope_llama3", {"batch": 2, "seqlen": 4096, "nhead_q": 32, "nhead_k": 8}),
]


def write_report(
    path: Path, target: str | None, suite: str, only: str | None, skip: str | None, budget: float
) -> None:
    if suite not in _SUITES:  # A user's own would bring its names along.
        raise InputError(f"--suite is {suite!r}{nearest(suite, _SUITES)}")
    check_destinations([(path, REPORT)])
    device = device_for(choose_target(target))
    cases = Suite([{"name": f"{name} {sizes}", "config": name, "sizes": sizes} for name, sizes in TUNED])
    bench = BenchRequest(only=only, skip=skip, target=device.target)
    tuning = TuneRequest(list(cases), device.target, budget)
    _expect_gpu(device)
    file = _File(path)
    with _shipped_choices():
        file.part("validation", lambda: _validate(file, suite, device.target))
        file.part("benchmark", lambda: _bench(file, bench))
        file.part("tuning", lambda: _tune(file, tuning))
    file.document["complete"] = True
    file.write()
    advice = "It is plain JSON: read it, and then send it to us, whether or not all has passed."
    say(f"Wrote {path}. {advice}", stderr=True)
    conclude(not file.passed)


def _expect_gpu(device: Any) -> None:
    if device.emulated:
        raise UnsupportedError(f"{device.target} is no GPU; `dispatcher devices` says what this machine has")


class _File:
    """Written anew as the work goes on, so that an interrupt or a lost machine leaves what there is."""

    def __init__(self, path: Path) -> None:
        self._path, self._scrub = path, scrubber()
        versions = software()
        # A kernel's release can name its builder.
        versions["platform"] = versions["platform"].partition("-")[0]
        self.document: dict[str, Any] = {
            "dispatcher-report": VERSION,
            "complete": False,
            "software": versions,
        }
        self.passed = True

    def part(self, name: str, work: Callable[[], None]) -> None:
        """One that cannot run says why, and the others go on."""
        say(f"{name.capitalize()}...", stderr=True)
        try:
            work()
        except DispatcherError as error:
            self.document[name] = self.document.get(name, {}) | {"passed": False, "problem": str(error)}
            say(f"{name}: {error}", "yellow", stderr=True)
        finally:
            self.write()
        self.passed &= self.document[name]["passed"]

    def write(self) -> None:
        if is_stream(self._path) and not self.document["complete"]:  # It cannot be written anew.
            return
        text = json.dumps(self._scrubbed(jsonable(self.document), False), indent=1)
        with whole_file(self._path, REPORT) as file:
            file.write(text.encode() + b"\n")

    def _scrubbed(self, value: Any, is_free: bool) -> Any:
        if isinstance(value, dict):
            return {key: self._scrubbed(each, is_free or key in _FREE_TEXT) for key, each in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(each, is_free) for each in value]
        return self._scrub(value) if is_free and isinstance(value, str) else value


@contextmanager
def _shipped_choices() -> Iterator[None]:
    """In the workers, so that the figures are those that any owner of this card gets."""
    before = os.environ.get(VARIABLE, "")
    os.environ[VARIABLE] = "off"
    try:
        yield
    finally:
        os.environ[VARIABLE] = before


def _validate(file: _File, suite: str, target: str) -> None:
    progress = CaseProgress()

    def note(report: Report) -> None:
        progress.advance(report)
        for device in report.devices.values():
            file.document["gpu"] = {
                name: getattr(device, name) for name in ("name", "arch", "compiler", "details")
            }
        cases = [
            {"name": case.name, **{name: getattr(case.outcomes[0], name) for name in _OUTCOME}}
            for case in report.cases
        ]
        verdict = {"passed": report.passed, "summary": report.summary}
        file.document["validation"] = {"suite": suite, **verdict, "cases": cases}

    with progress.bar:
        note(validate(suite, [target], progress=note))


def _bench(file: _File, request: BenchRequest) -> None:
    bar = progress_bar(auto_refresh=False)
    task = bar.add_task("")

    def progress(what: str, done: int, total: int) -> None:
        bar.update(task, description=what, completed=done, total=total, refresh=True)

    def note(report: Any) -> None:
        file.document["benchmark"] = report.to_json()
        file.write()

    with bar:
        run(request, progress, note)


def _tune(file: _File, request: TuneRequest) -> None:
    cases: list[dict[str, Any]] = []
    for tuning in with_progress(request, lambda _: None):
        cases.append(to_json(tuning))
        passed = len(cases) == len(request.cases) and all(case["passed"] for case in cases)
        file.document["tuning"] = {"passed": passed, "cases": cases}
        file.write()
