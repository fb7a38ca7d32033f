"""A pytest plugin that ends the run with a table of what each backend serves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import pytest
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dispatcher.testing.forms import FAILED, REFUSED, RIGHT

PROPERTY = "conformance"
"""Of a test's report: the target, the op, the option, and the verdict on each form."""


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    rows: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for outcome in ("failed", "passed", "skipped"):
        for report in terminalreporter.getreports(outcome):
            for key, record in getattr(report, "user_properties", ()):
                if key == PROPERTY:
                    target, op, option, by_form = record
                    rows[target][op, _verdict(by_form)].append(option)
    for target, alike in sorted(rows.items()):
        headers = Column("op", no_wrap=True), Column("verdict", max_width=24), "options"
        table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for (op, verdict), options in sorted(alike.items(), key=lambda row: row[0][0]):
            table.add_row(*map(Text, (op, verdict, ", ".join(options))))
        terminalreporter.section(f"what {target} serves")
        for line in Console().render_lines(table, pad=False):
            terminalreporter.line("".join(segment.text for segment in line).rstrip())


def _verdict(by_form: Mapping[str, str]) -> str:
    failed, refused = ([form for form in by_form if by_form[form] == kind] for kind in (FAILED, REFUSED))
    if failed:
        return f"{FAILED} ({failed[0]})"
    if RIGHT not in by_form.values():
        return REFUSED if refused else "not tried"
    return f"{RIGHT} ({REFUSED}: {', '.join(refused)})" if refused else RIGHT
