"""`dispatcher compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.common import Json
from dispatcher.cli.reports import Html, Junit, finish
from dispatcher.validation import compare


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE FILE...", help="From validate --save.")],
    html: Html = None,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Hold saved validations from different machines against each other."""
    finish(compare(*files, html=html, junit=junit), as_json)
