"""`dispatcher compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.common import Html, Json, Junit


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE FILE...", help="From validate --save.")],
    html: Html = None,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Hold saved validations from different machines against each other."""
    from dispatcher.cli.reports import finish
    from dispatcher.validation import compare

    finish(compare(*files, html=html, junit=junit), as_json)
