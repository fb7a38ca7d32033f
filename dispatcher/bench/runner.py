"""Runs a request: compiles everything in parallel, then measures in a worker that is replaced if lost."""

from __future__ import annotations

import importlib.util
import multiprocessing
import pkgutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from typing import Any

from dispatcher.bench.compiling import precompile
from dispatcher.bench.request import BenchRequest
from dispatcher.bench.results import BenchReport, RowResult, Survey
from dispatcher.errors import DispatcherError, LaunchError, UnsupportedError, how_to_install
from dispatcher.plugin import Resources
from dispatcher.support.workers import Worker, Workers, borrowed, usable_cores

MAX_PROCESSES = 32
_WORKING_SECONDS, _WAITING_SECONDS = 240, 8
"""Of silence, after which a worker counts as hung: in general, and while it only waits for the device."""
_WORKING_CALLS, _WAITING_CALLS = 1000, 50
"""Added to those, in calls at the matrix ceiling. On a small GPU, one call may take seconds."""

Progress = Callable[[str, int, int], None]
"""Is told what is going on, how many steps of it are done, and how many there are."""


def run(request: BenchRequest, progress: Progress, on_row: Callable[[BenchReport], None]) -> BenchReport:
    """`on_row` is given the report so far, after each row."""
    expect_torch()
    with closing(_workers()) as workers:
        worker = workers.add()
        progress("measuring the ceilings", 0, 1)
        try:
            survey: Survey = worker.call(_WORKING_SECONDS, _in_child, "survey", request)
        except LaunchError as error:
            raise LaunchError(f"the benchmark could not start: {error}") from None
        resources = _compile_ahead(request, survey, progress)
        report = BenchReport(survey.machine, [row.group for row in survey.rows])
        measurer = _Measurer(worker, request, survey)
        for index, row in enumerate(survey.rows):
            progress(f"{row.group}: {row.name}", index, len(survey.rows))
            report.rows.append(measurer.measure(index))
            for timing in report.rows[-1].timings:
                used = [resources.get(id(source)) for source in survey.sources.get((index, timing.name), ())]
                if known := [each for each in used if isinstance(each, Resources)]:
                    timing.registers = max(each.registers for each in known)
                    timing.spill_bytes = sum(each.spill_bytes for each in known)
                    timing.warnings = [warning for each in known for warning in each.warnings]
            on_row(report)
    return report


def expect_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(f"the peers and the timer need PyTorch: {how_to_install('torch')}")


class _Measurer:
    """Blames a lost worker on the contender that was running, and measures the row again without that."""

    def __init__(self, worker: Worker, request: BenchRequest, survey: Survey) -> None:
        self._worker, self._request, self._survey = worker, request, survey
        self._suspect: str | None = None
        self._call_seconds = 0.0
        self._losses: Counter[tuple[str, str]] = Counter()
        self._banned: dict[str, dict[str, str]] = defaultdict(dict)

    def measure(self, index: int) -> RowResult:
        row = self._survey.rows[index]
        self._call_seconds = row.flops / self._survey.machine.matrix_tflops / 1e12
        excluded = dict(self._banned[row.group])
        job = partial(_in_child, "measure", self._request, self._survey.machine, index, excluded)
        while True:
            try:
                result: RowResult = self._worker.call(self._listen((None, False)), job, listen=self._listen)
                return result
            except LaunchError as error:
                self._worker.stop()
                cause = " ".join(str(error).split())[:400]
            if self._suspect is None:
                for timing in row.timings:
                    timing.problem = excluded.get(timing.name, cause)
                return row
            excluded[self._suspect] = cause
            self._losses[row.group, self._suspect] += 1
            # A candidate that failed once cannot win, and nobody gets a third try in one group.
            if self._losses[row.group, self._suspect] >= (1 if self._request.tune else 2):
                self._banned[row.group][self._suspect] = f"left out after {row.name}: {cause}"

    def _listen(self, state: tuple[str | None, bool]) -> float:
        self._suspect, awaiting_device = state
        if awaiting_device:
            return _WAITING_SECONDS + _WAITING_CALLS * self._call_seconds
        return _WORKING_SECONDS + _WORKING_CALLS * self._call_seconds


def _compile_ahead(request: BenchRequest, survey: Survey, progress: Progress) -> dict[object, Any]:
    """Each source's `Resources`, by its id, where asked for. A failure shows again when it is measured."""
    jobs: dict[object, Callable[[], Any]] = {
        ("peers", index): partial(_in_child, "warm_peers", request, index) for index in survey.compiled_peers
    }
    for sources in survey.sources.values():
        for source in sources:
            jobs[id(source)] = partial(precompile, survey.target, survey.arch, source, request.tune)

    def work(job: Callable[[], Any]) -> Any:
        with borrowed(pool) as worker:
            try:
                return worker.call(_WORKING_SECONDS, job)
            except DispatcherError:
                return worker.stop()

    count = min(usable_cores(), MAX_PROCESSES)
    with closing(_workers()) as workers, ThreadPoolExecutor(count) as threads:
        pool = workers.pool(count)
        try:
            futures = {key: threads.submit(work, job) for key, job in jobs.items()}
            progress("compiling", 0, len(jobs))
            for done, _ in enumerate(as_completed(futures.values()), 1):
                progress("compiling", done, len(jobs))
        finally:
            workers.abort()
    return {key: future.result() for key, future in futures.items()}


def _workers() -> Workers:
    # torch.compile keeps its cache in the temporary folder, and would start a pool of its own in each worker.
    environment = {"TMPDIR": tempfile.gettempdir(), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return Workers(environment, _set_up_child, "hung: no answer in {:g} s")


def _set_up_child() -> None:
    # Under any other start method a peer's lock is a named semaphore, which outlives a killed process.
    multiprocessing.set_start_method("fork", force=True)


def _in_child(function: str, *arguments: Any) -> Any:
    """By name, so that the parent imports no PyTorch."""
    return pkgutil.resolve_name(f"dispatcher.bench.child:{function}")(*arguments)
