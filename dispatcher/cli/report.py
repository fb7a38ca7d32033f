"""`dispatcher report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.common import Target
from dispatcher.cli.timing import Only, Skip


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The JSON file to write.")],
    target: Target = None,
    suite: Annotated[
        str, typer.Option(metavar="NAME", help="What to validate: quick or thorough.")
    ] = "thorough",
    only: Only = None,
    skip: Skip = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="For the tuning.")] = 600,
) -> None:
    """Validate, benchmark and tune this GPU, into one file to send us. It names no host, user or path."""
    from dispatcher.cli.card_report import write_report

    write_report(file, target, suite, only, skip, budget)
