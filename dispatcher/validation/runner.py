"""`validate`: every case of a suite on every target."""

from __future__ import annotations

import importlib.metadata
import itertools
import platform
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime

from dispatcher.core.contract.expect import expect_integer, expect_number
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import choose_target, read_target
from dispatcher.errors import InputError
from dispatcher.support.files import Destination, check_destinations
from dispatcher.support.json_values import jsonable
from dispatcher.support.spelling import match, nearest
from dispatcher.validation.case import Case, shown
from dispatcher.validation.drawing import RandomSuite
from dispatcher.validation.elements import Elements, PackedVector, Side, compare_sides
from dispatcher.validation.fleet import Fleet
from dispatcher.validation.machine import Findings, Machine, Settings
from dispatcher.validation.pickling import pack
from dispatcher.validation.repeating import Shrinker, command_for
from dispatcher.validation.report import FAULTS, CaseReport, Outcome, Report, idle_targets, unserved
from dispatcher.validation.saved import SAVED, Header, Record, ValidationWriter
from dispatcher.validation.suite import MAX_CASES, Suite
from dispatcher.validation.writing import JUNIT, PAGE, UnwrittenError, write_reports

DEFAULT_TIMEOUT = 300.0
_CHECKS = ("auto", "full", "sample")


def validate(
    suite: object = None,
    targets: Sequence[str] | str | None = None,
    *,
    cases: Sequence[str] | str = (),
    seed: int | None = None,
    variant: str | None = None,
    random: int | None = None,
    shrink: bool = False,
    require_all: bool = False,
    check: str = "auto",
    timeout: float | None = None,
    workers: int | None = None,
    ray: str | None = None,
    save: Destination = None,
    html: Destination = None,
    junit: Destination = None,
    progress: Callable[[Report], object] | None = None,
) -> Report:
    """Runs every case on every target, and holds the outputs against the reference and against each other.

    A wrong output, a crash or a hang is an outcome in the report, and is not raised: look at `report.passed`.
    A file that cannot be written is an `InputError` at the end, whose `report` is the whole report.

    Args:
        suite: A shipped suite's name, a path, a dict with a file's fields, a config, or a list of cases.
            By default `"quick"`, or with `random` every op.
        targets: By default the suite's, else `DISPATCHER_TARGET`, else every GPU, else two emulated ones.
            A `@kernel` gets those beside the GPUs.
        cases: Names or shell patterns of the cases to run.
        seed: Replaces the suite's seeds.
        variant: Forces it in every case.
        random: Draws so many cases. Each keeps what a case of the suite sets.
        shrink: Gives each fault the `smallest` case that still has it.
        require_all: An unsupported case fails the run.
        check: `"auto"`, `"full"` or `"sample"`.
        timeout: Seconds for one case on one target, compiling included.
        workers: Processes for references and emulators on each machine.
        ray: The address of a Ray cluster whose nodes do the work.
        save: A file for `compare`. It grows case by case.
        html: A file for a self-contained page.
        junit: A file for JUnit XML.
        progress: Called with the report so far, at the start and after each case.
    """
    mode = match(check, _CHECKS)
    if mode is None:
        raise InputError(f"check is {check!r}{nearest(check, _CHECKS)}")
    if workers is not None:
        workers = expect_integer({"workers": workers}, "workers", 1, 256)
    if timeout is not None and expect_number({"timeout": timeout}, "timeout") <= 0:
        raise InputError(f"timeout is {timeout}; expected seconds above 0")
    loaded = load_suite(suite, random, seed, _names("cases", cases), variant)
    check_destinations([(save, SAVED), (html, PAGE), (junit, JUNIT)], inputs=loaded.files)
    if save is not None:
        ValidationWriter.check(save)
    given = _names("targets", targets)
    named = given or loaded.targets or _names("DISPATCHER_TARGET", choose_target())
    plugins = list(registry().registered)
    limit = timeout or loaded.timeout or DEFAULT_TIMEOUT
    settings = Settings(pack(plugins, plugins), mode, limit, workers, loaded.untrusted)
    options = [] if seed is None else [f"--seed={seed}"]
    options += [] if mode == "auto" else [f"--check={mode}"]
    options += [] if timeout is None and loaded.timeout is None else [f"--timeout={settings.timeout:g}"]

    start = time.monotonic()
    with ExitStack() as stack:
        site: Machine | Fleet = stack.enter_context(
            closing(Machine(settings, cases=len(loaded)) if ray is None else Fleet(ray, settings))
        )
        offer = site.open(list(dict.fromkeys(map(read_target, named))))
        for error in offer.missing.values():
            raise error
        site.notes.extend([*loaded.notes, *offer.notes])
        report = Report(loaded.name, offer.targets, len(loaded), notes=site.notes)
        report.gaps += [f"a GPU is left out ({cause})" for cause in offer.left_out]
        header = _header(report, require_all)
        writer = None if save is None else stack.enter_context(closing(ValidationWriter(save, header)))
        unsaved: list[str] = []

        def run(case: Case) -> Record:
            own = loaded.targets_of(case, report.targets, replaced=bool(given))
            found = site.run(pack(case, plugins), own) if own else [Findings()]
            record = _record(case, report.targets, found, loaded, options)
            if not shrink:
                return record
            shrinker = Shrinker(site, plugins, settings.timeout, options, loaded.path)
            outcomes = tuple(shrinker.shrunk(case, each, record.devices) for each in record.case.outcomes)
            return replace(record, case=replace(record.case, outcomes=outcomes))

        def finish(stopped_by: type[BaseException] | None, *_: object) -> None:
            report.cases.sort(key=lambda case: case.number)
            report.gaps += [] if stopped_by else idle_targets(report)
            report.gaps += unserved(report, report.targets if require_all else ())
            report.seconds = time.monotonic() - start
            try:
                if report.cases:
                    write_reports(report, html, junit, unsaved)
            except UnwrittenError as error:
                if stopped_by is None:
                    raise
                warnings.warn(str(error), RuntimeWarning, stacklevel=1)

        stack.push(finish)
        threads = stack.enter_context(ThreadPoolExecutor(offer.slots))
        stack.callback(site.abort)  # First to run on the way out, or the threads would finish their cases.
        if progress is not None:
            progress(report)
        for record in _as_finished(threads, run, iter(loaded), offer.slots):
            new = {key: device for key, device in record.devices.items() if key not in report.devices}
            if writer is not None and not unsaved:
                try:
                    writer.add(replace(record, devices=new))
                except InputError as error:
                    unsaved.append(str(error))
            report.devices |= new
            report.cases.append(record.case)
            if progress is not None:
                progress(report)
    return report


def load_suite(
    source: object, random: int | None, seed: int | None, select: Sequence[str], variant: str | None
) -> Suite:
    if seed is not None:
        seed = expect_integer({"seed": seed}, "seed", 0, 2**63 - 1)
    if random is None:
        return Suite("quick" if source is None else source, seed, select, variant)
    count = expect_integer({"random": random}, "random", 1, MAX_CASES)
    return RandomSuite(source, count, seed, select, variant)


def _names(argument: str, names: Sequence[str] | str | None) -> list[str]:
    if names is None or isinstance(names, str):
        return [] if names is None else [names]
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} is {names!r:.60}; expected a string or a list of strings")
    return list(names)


def _as_finished(
    threads: ThreadPoolExecutor, run: Callable[[Case], Record], cases: Iterator[Case], slots: int
) -> Iterator[Record]:
    """No more cases are in flight than there is room for, so memory does not grow with the suite."""
    pending: set[Future[Record]] = set()
    while True:
        pending |= {threads.submit(run, case) for case in itertools.islice(cases, slots - len(pending))}
        if not pending:
            return
        finished, pending = wait(pending, return_when=FIRST_COMPLETED)
        for future in finished:
            yield future.result()


def _record(
    case: Case, targets: list[str], found: list[Findings], suite: Suite, options: list[str]
) -> Record:
    first = next((findings for findings in found if findings.digest), found[0])
    outcomes = {target: Outcome(target, "absent", "the case is for another target") for target in targets}
    values: dict[str, dict[str, PackedVector]] = {}
    for findings in found:
        if findings.digest in (None, first.digest) and _same_places(findings, first):
            outcomes |= findings.outcomes
            values |= findings.values
        else:
            message = "its node made other inputs than another node; install the same release on both"
            outcomes |= {target: Outcome(target, "error", message) for target in findings.outcomes}
    known = {key: device for findings in found for key, device in findings.devices.items()}
    devices = {it.device: known[it.device] for it in outcomes.values() if it.device in known}
    for target, outcome in outcomes.items():
        if outcome.status in FAULTS:
            command = command_for(suite.arguments(case), outcome, devices, options)
            outcomes[target] = replace(outcome, command=command)
    sides = [Side(target, first.positions, values[target]) for target in targets if target in values]
    pairs = [
        pair
        for pair in itertools.combinations(sides, 2)
        if outcomes[pair[0].label].device != outcomes[pair[1].label].device
    ]
    report = CaseReport(
        number=case.number,
        name=case.name,
        config=shown(dict(case.config)),
        sizes=jsonable(case.sizes),
        seed=case.seed,
        digest=first.digest,
        outcomes=tuple(outcomes[target] for target in targets),
        comparisons=tuple(pair for pair in itertools.starmap(compare_sides, pairs) if pair.elements),
        inputs={} if case.inputs is None else jsonable(case.inputs.described()),
    )
    return Record(report, devices, Elements(first.positions, values))


def _same_places(findings: Findings, first: Findings) -> bool:
    places = [
        {name: (kept.shape, kept.indices) for name, kept in side.positions.items()}
        for side in (findings, first)
    ]
    return not findings.values or places[0] == places[1]


def software() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("kernel-dispatcher", "numpy")}
    return versions | {"python": platform.python_version(), "platform": platform.platform()}


def _header(report: Report, require_all: bool) -> Header:
    created = datetime.now(UTC).isoformat("T", "microseconds")  # It tells two runs from a copy of one.
    gaps, notes = list(report.gaps), list(report.notes)
    return Header(report.suite, report.targets, report.total, created, software(), gaps, require_all, notes)
