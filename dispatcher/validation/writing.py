"""A report as an HTML page and as JUnit XML."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, BinaryIO
from xml.etree import ElementTree

from dispatcher.errors import InputError
from dispatcher.support.files import Destination, Kind, whole_file, xml_start
from dispatcher.support.text import printable
from dispatcher.validation.page import render_page
from dispatcher.validation.report import Report
from dispatcher.validation.words import disagreement, smallest

PAGE = Kind.starting("an HTML page", b"(?i)" + xml_start(b"html"))
JUNIT = Kind.starting("a JUnit report", xml_start(b"testsuites?"))


class UnwrittenError(InputError):
    """The work is done, and `report` is whole, but a file of it could not be written."""

    report: Report

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.report)


def write_reports(report: Report, html: Destination, junit: Destination, causes: Sequence[str] = ()) -> None:
    """Writes each file that can be written. `causes` say why earlier files of this report were not."""
    causes = list(causes)
    for path, kind, write in ((html, PAGE, _write_page), (junit, JUNIT, _write_junit)):
        if path is not None:
            try:
                with whole_file(path, kind) as file:
                    write(report, file)
            except InputError as error:
                causes.append(str(error))
    if causes:
        raise UnwrittenError("\n".join(causes), report)


def _write_page(report: Report, file: BinaryIO) -> None:
    file.writelines(piece.encode(errors="backslashreplace") for piece in render_page(report))


def _write_junit(report: Report, file: BinaryIO) -> None:
    ElementTree.ElementTree(_junit(report)).write(file, encoding="utf-8", xml_declaration=True)
    file.write(b"\n")


def _junit(report: Report) -> ElementTree.Element:
    """A test suite for each target, and one for the agreement between targets."""
    root = ElementTree.Element("testsuites", name=printable(report.suite))
    suites: dict[str, ElementTree.Element] = {}

    def add(suite: str, name: str, kind: str | None, text: str, seconds: float = 0) -> None:
        if suite not in suites:
            suites[suite] = ElementTree.SubElement(root, "testsuite", name=printable(suite))
        attributes = {"classname": printable(suite), "name": printable(name), "time": f"{seconds:.6f}"}
        test = ElementTree.SubElement(suites[suite], "testcase", attributes)
        if kind is not None:
            text = printable(text, keep="\n")  # XML has no way to write most control characters.
            ElementTree.SubElement(test, kind, message=text.partition("\n")[0]).text = text

    kinds = {"passed": None, "failed": "failure", "unsupported": "skipped", "absent": "skipped"}
    for case in report.cases:
        for outcome in case.outcomes:
            lines = [outcome.message, outcome.command]
            lines += [smallest(outcome.smallest), outcome.smallest.command] if outcome.smallest else []
            text = "\n".join(filter(None, lines))
            seconds = (outcome.time_ms or 0) / 1000
            add(outcome.target, case.name, kinds.get(outcome.status, "error"), text, seconds)
    for case in report.cases:
        if case.comparisons:
            text = "\n".join(map(disagreement, case.disagreements))
            add("between targets", case.name, "failure" if text else None, text)
    faultless = root.find(".//failure") is None and root.find(".//error") is None
    if report.gaps or len(report.cases) < report.total or (faultless and not report.passed):
        add("the run", "is complete and checks every target", "error", report.summary)
    totals = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *suites.values()):
        for total, tag in totals.items():
            element.set(total, str(len(element.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # The schema has it for a test suite alone.
    ElementTree.indent(root)
    return root
