"""`compare`: saved validations from different machines, against each other."""

from __future__ import annotations

import itertools
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from dispatcher.errors import InputError
from dispatcher.support.files import Destination, check_destinations
from dispatcher.validation.elements import Side, compare_sides
from dispatcher.validation.report import CaseReport, Outcome, Report, idle_targets, unserved
from dispatcher.validation.saved import Reader, Record
from dispatcher.validation.writing import JUNIT, PAGE, write_reports


def compare(*files: str | os.PathLike[str], html: Destination = None, junit: Destination = None) -> Report:
    """Holds every target of each file against every target of the others, in the cases of the same name.

    The report has a column for each target of each file. It passes if they agree, and each file is a whole
    run of its own that passed. A file that cannot be read, or a case whose inputs differ between files, is an
    `InputError`.
    """
    check_destinations([(html, PAGE), (junit, JUNIT)], inputs=files)
    if len(files) < 2:
        raise InputError(f"compare needs at least two saved validations, and got {len(files)}")
    labels = _labels([os.fspath(file) for file in files])
    with ExitStack() as stack:
        readers = []
        for file in files:
            try:
                readers.append(Reader(stack.enter_context(Path(file).open("rb")), os.fspath(file)))
            except OSError as error:
                raise InputError(f"cannot read {os.fspath(file)}: {error.strerror}") from None
        report = _compare(dict(zip(labels, readers, strict=True)))
    write_reports(report, html, junit)
    return report


def _labels(paths: list[str]) -> list[str]:
    for labels in ([Path(path).name for path in paths], paths):
        if len(set(labels)) == len(paths):
            return labels
    return [f"{path} #{number}" for number, path in enumerate(paths, 1)]


def _compare(readers: dict[str, Reader]) -> Report:
    suites = " and ".join(dict.fromkeys(reader.header.suite for reader in readers.values()))
    columns = [
        _column(label, target) for label, reader in readers.items() for target in reader.header.targets
    ]
    notes = dict.fromkeys(note for reader in readers.values() for note in reader.header.notes)
    report = Report(suites, columns, total=0, notes=list(notes))

    def others(label: str) -> str:
        return " or ".join(reader.name for other, reader in readers.items() if other != label)

    offsets: dict[str, dict[str, int]] = {}
    for label, reader in readers.items():
        found = []
        for offset, record in reader.records():
            found.append((record.case.number, record.case.name, offset))
            report.devices |= {_column(label, key): device for key, device in record.devices.items()}
        offsets[label] = {name: offset for _, name, offset in sorted(found)}
        if len(found) < reader.header.total:
            report.gaps.append(f"{label} was interrupted after {len(found)} of {reader.header.total} cases")
        report.gaps += [f"{label}: {gap}" for gap in reader.header.gaps]
    for first, second in itertools.combinations(readers, 2):
        if readers[second].is_copy_of(readers[first]):
            report.gaps.append(f"{first} and {second} are copies of one run, which agrees with itself")
    for label, own in offsets.items():
        if not any(own.keys() & other.keys() for other in offsets.values() if other is not own):
            raise InputError(f"{readers[label].name} has no case in common with {others(label)}")

    compared: set[str] = set()
    for number, name in enumerate(dict.fromkeys(itertools.chain(*offsets.values()))):
        records = {label: readers[label].record(own[name]) for label, own in offsets.items() if name in own}
        report.cases.append(_case(number, records, readers))
        compared.update(side for pair in report.cases[-1].comparisons for side in (pair.first, pair.second))
    for label, reader in readers.items():
        if not any(_column(label, target) in compared for target in reader.header.targets):
            raise InputError(f"no case has outputs both in {reader.name} and in {others(label)}")
    report.total = len(report.cases)
    strict = {label: reader.header.targets for label, reader in readers.items() if reader.header.require_all}
    report.gaps += idle_targets(report)
    report.gaps += unserved(report, [_column(label, name) for label in strict for name in strict[label]])
    return report


def _column(label: str, target: str) -> str:
    return f"{label}: {target}"


def _case(number: int, records: dict[str, Record], readers: dict[str, Reader]) -> CaseReport:
    made = [(readers[label], record) for label, record in records.items() if record.case.digest is not None]
    for first, second in itertools.pairwise(made):
        _require_same_call(first, second)
    outcomes = []
    sides: dict[str, list[Side]] = {}
    for label, reader in readers.items():
        if label not in records:
            outcomes += [
                Outcome(_column(label, name), "absent", "not in this file") for name in reader.header.targets
            ]
            continue
        elements = records[label].elements
        sides[label] = [
            Side(_column(label, name), elements.positions, kept) for name, kept in elements.values.items()
        ]
        outcomes += [
            replace(own, target=_column(label, own.target), device=own.device and _column(label, own.device))
            for own in records[label].case.outcomes
        ]
    pairs = (
        pair for groups in itertools.combinations(sides.values(), 2) for pair in itertools.product(*groups)
    )
    comparisons = tuple(pair for pair in itertools.starmap(compare_sides, pairs) if pair.elements)
    case = made[0][1].case if made else next(iter(records.values())).case
    return replace(case, number=number, outcomes=tuple(outcomes), comparisons=comparisons)


def _require_same_call(first: tuple[Reader, Record], second: tuple[Reader, Record]) -> None:
    readers, records = (first[0], second[0]), (first[1], second[1])
    one, two = (record.case for record in records)
    # A field that only one release has is no difference: its default keeps the older behaviour.
    settings = {name: (value, two.config[name]) for name, value in one.config.items() if name in two.config}
    shapes = [{name: kept.shape for name, kept in record.elements.positions.items()} for record in records]
    if one.digest != two.digest:
        left, right = (case.inputs or case.sizes for case in (one, two))
        settings |= {name: (left.get(name), right.get(name)) for name in left | right}
        settings["seed"] = one.seed, two.seed
    causes = [
        f"{name} is {left!r} and {right!r}" for name, (left, right) in settings.items() if left != right
    ]
    if one.digest != two.digest and not causes:
        causes = [f"the digests are {one.digest:.12} and {two.digest:.12}"]
        software = [reader.header.software for reader in readers]
        causes += [
            f"{name} is {software[0].get(name)} and {software[1].get(name)}"
            for name in ("kernel-dispatcher", "numpy")
            if software[0].get(name) != software[1].get(name)
        ]
        older = min(readers, key=lambda reader: reader.header.created)
        raise InputError(
            f"{readers[0].name} and {readers[1].name} have different inputs for case {one.name!r}: its "
            f"sample inputs have changed ({'; '.join(causes)}). A new run is needed: validate again where "
            f"{older.name} was saved, with the same release as the other."
        )
    if not causes and shapes[0] != shapes[1]:
        causes = [f"the outputs are {shapes[0]} and {shapes[1]}"]
    if causes:
        same = "the same files of inputs" if one.inputs or two.inputs else "the same suite, seed and release"
        raise InputError(
            f"{readers[0].name} and {readers[1].name} have different inputs for case {one.name!r}: "
            f"{'; '.join(causes)}. Save both from {same}."
        )
