"""What the commands share: options, output, and the way from an error to an exit status.

A command is a function named `command` in a file of its own. It takes `as_json: Json = False`, prints with
`print_json` or with `say` and `show`, and ends with `conclude` if it checks something. For a user's
mistake it lets an `InputError` go. All these files are imported at the start, so a command makes its
slow imports (NumPy, pydantic, and so most of the core) when it runs. That keeps `--help` quick.
"""

from __future__ import annotations

import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from dispatcher.cli import BAD_INPUT, FAILED, INTERRUPTED
from dispatcher.errors import CompileError, DispatcherError, InputError, LaunchError, MismatchError
from dispatcher.support.files import Kind, explain_os_error, xml_start
from dispatcher.support.text import printable

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
ConfigArgument = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG", help="A TOML or JSON config, a shipped one's name, or a .py with a @kernel."
    ),
]
Target = Annotated[
    str | None, typer.Option("--target", "-t", metavar="TARGET", help="Such as cuda, hip:1 or emu:gfx942.")
]
Targets = Annotated[
    list[str] | None,
    typer.Option("--target", "-t", metavar="TARGET", help="Such as cuda, hip:1 or emu:gfx942. Repeatable."),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=VALUE", help="A size of the sample inputs. Repeatable."),
]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained HTML page.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")]

SVG = Kind.starting("an SVG picture", xml_start(b"svg"))


def console(stderr: bool = False) -> Console:
    """A console that takes strings as they are: markup in a name stays text. A pipe gets unbroken lines."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=200 if piped else None)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    """Prints text that the terminal alone may wrap, so that a path or a command can be copied."""
    with _printing(stderr):
        console(stderr).print(Text(printable(text, keep="\n"), style), soft_wrap=True)


def show(renderable: RenderableType, soft_wrap: bool = False) -> None:
    with _printing():
        console().print(renderable, soft_wrap=soft_wrap)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    """The one look of all tables. A cell is any value, or a `rich.text.Text` for a style."""
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        result.add_column(printable(column), overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else printable(str(cell), keep="\n") for cell in row))
    return result


def print_json(document: object) -> None:
    """Strict JSON: NaN and infinities become null."""
    from dispatcher.support.json_values import jsonable

    with _printing():
        print(json.dumps(jsonable(document), indent=2, allow_nan=False), flush=True)


@contextmanager
def _printing(stderr: bool = False) -> Iterator[None]:
    """A full standard error stops no work, since there is nowhere to tell of it."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if not stderr:
            raise InputError(f"cannot write to standard output: {error.strerror}") from None


def conclude(failed: bool, mistakes: Sequence[str] = ()) -> None:
    """Ends a command that has printed its result. No mistake hides a failed check."""
    for mistake in mistakes:
        say(f"error: {mistake}", "red", stderr=True)
    if failed or mistakes:
        raise typer.Exit(FAILED if failed else BAD_INPUT)


def _say_warning(message: object, *_: object, **__: object) -> None:
    say(f"warning: {message}", "yellow", stderr=True)


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with errors turned into a message and an exit status."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _say_warning
                command(**options)
            return
        except BrokenPipeError:
            raise  # typer ends quietly.
        except KeyboardInterrupt:
            status, message = INTERRUPTED, "interrupted"
        except (MismatchError, CompileError, LaunchError) as error:
            status, message = FAILED, str(error)
        except DispatcherError as error:
            status, message = BAD_INPUT, str(error)
        except MemoryError as error:
            status, message = BAD_INPUT, f"the problem does not fit in this machine's memory. {error}"
        except OSError as error:
            status, message = BAD_INPUT, explain_os_error(error)
        except ValueError as error:
            from pydantic import ValidationError

            from dispatcher.core.contract.lenient import summary

            if not isinstance(error, ValidationError):
                raise
            status, message = BAD_INPUT, summary(error)
        say(f"error: {message}", "red", stderr=True)
        if options.get("as_json"):
            with suppress(InputError):
                print_json({"error": message})
        raise typer.Exit(status)

    return run
