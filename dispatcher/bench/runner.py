"""Runs a request: compiles everything in parallel, then measures in a child that is replaced if lost."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

from dispatcher.bench.messages import Lost, Survey, Working
from dispatcher.bench.process import Child
from dispatcher.bench.request import BenchRequest
from dispatcher.bench.results import BenchReport, RowResult
from dispatcher.errors import LaunchError, UnsupportedError, how_to_install
from dispatcher.plugin import Resources

_MAX_PROCESSES = 32

Progress = Callable[[str, int, int], None]
"""Is told what is going on, how many steps of it are done, and how many there are."""


@dataclass(frozen=True)
class Patience:
    """Seconds of silence after which a child counts as hung."""

    working: float = 240
    awaiting_device: float = 8


def run(
    request: BenchRequest,
    progress: Progress,
    on_row: Callable[[BenchReport], None],
    patience: Patience | None = None,
) -> BenchReport:
    """`on_row` is given the report so far, after each row."""
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(f"the peers and the timer need PyTorch: {how_to_install('torch')}")
    patience = patience or Patience()
    progress("measuring the ceilings", 0, 1)
    with Child("dispatcher.bench.child.survey", request) as child:
        survey = child.receive(patience.working)
    if isinstance(survey, Lost):
        raise LaunchError(f"the benchmark could not start: {survey.reason}")
    resources = _compile_ahead(request, survey, progress, patience)
    report = BenchReport(survey.machine, [row.group for row in survey.rows])

    def finish(result: RowResult) -> None:
        index = len(report.rows)
        for timing in result.timings:
            used = [resources.get(id(source)) for source in survey.sources.get((index, timing.name), ())]
            if known := [each for each in used if isinstance(each, Resources)]:
                timing.registers = max(each.registers for each in known)
                timing.spill_bytes = sum(each.spill_bytes for each in known)
                timing.warnings = [warning for each in known for warning in each.warnings]
        report.rows.append(result)
        on_row(report)

    excluded: dict[int, dict[str, str]] = defaultdict(dict)
    losses: Counter[tuple[str, str]] = Counter()
    while len(report.rows) < len(survey.rows):
        state, message = Working(None, False), None
        with Child(
            "dispatcher.bench.child.measure", request, survey.machine, len(report.rows), excluded
        ) as child:
            while len(report.rows) < len(survey.rows) and not isinstance(message, Lost):
                row = survey.rows[len(report.rows)]
                progress(f"{row.group}: {row.name}", len(report.rows), len(survey.rows))
                message = child.receive(
                    patience.awaiting_device if state.awaiting_device else patience.working
                )
                if isinstance(message, Working):
                    state = message
                elif isinstance(message, RowResult):
                    finish(message)
        if not isinstance(message, Lost):
            break
        if state.contender is None:
            for timing in row.timings:
                timing.problem = excluded[len(report.rows)].get(timing.name, message.reason)
            finish(row)
            continue
        excluded[len(report.rows)][state.contender] = message.reason
        losses[row.group, state.contender] += 1
        # A candidate that failed once cannot win, and nobody gets a third try in one group.
        if losses[row.group, state.contender] >= (1 if request.tune else 2):
            for index, other in enumerate(survey.rows):
                if other.group == row.group:
                    excluded[index].setdefault(
                        state.contender, f"left out after {row.name}: {message.reason}"
                    )
    return report


def _compile_ahead(
    request: BenchRequest, survey: Survey, progress: Progress, patience: Patience
) -> dict[int, Any]:
    """Each source's `Resources`, by its id, where asked for. A failure shows again when it is measured."""
    sources = {id(source): source for own in survey.sources.values() for source in own}
    jobs: dict[Any, tuple[Any, ...]] = {
        ("peers", index): ("dispatcher.bench.child.warm_peers", request, index)
        for index in survey.compiled_peers
    }
    for key, source in sources.items():
        jobs[key] = (
            "dispatcher.bench.compiling.precompile",
            survey.target,
            survey.arch,
            source,
            request.tune,
        )
    running: set[Child] = set()
    lock, stopped = threading.Lock(), threading.Event()

    def work(function: str, *arguments: Any) -> Any:
        with lock:
            if stopped.is_set():
                return None
            running.add(child := Child(function, *arguments))
        try:
            return child.receive(patience.working)
        except UnsupportedError:
            return None
        finally:
            with lock:
                running.remove(child)
                child.close()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_PROCESSES)) as pool:
        futures = {key: pool.submit(work, *job) for key, job in jobs.items()}
        try:
            progress("compiling", 0, len(jobs))
            for done, _ in enumerate(as_completed(futures.values()), 1):
                progress("compiling", done, len(jobs))
        finally:
            with lock:
                stopped.set()
                for child in running:
                    child.kill()
    return {key: future.result() for key, future in futures.items()}
