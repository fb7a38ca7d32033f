"""`dispatcher compare`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.common import Html, Json, Junit
from dispatcher.errors import InputError


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE FILE...", help="From validate --save.")],
    html: Html = None,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Hold saved validations from different machines against each other."""
    from dispatcher.cli.reports import report_on
    from dispatcher.validation import compare

    for first, second in itertools.combinations(files, 2):
        if first.is_file() and second.is_file() and first.samefile(second):
            raise InputError(f"{first} and {second} are one file, which would agree with itself")
    report_on(lambda: compare(*files, html=html, junit=junit), as_json)
