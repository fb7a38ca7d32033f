"""The `dispatcher` command. This file imports little, so that Ctrl-C is caught from the start."""

import io
import os
import signal
import sys
from contextlib import suppress
from types import FrameType

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

# These load before a command has begun any work, so there is nothing to clean up yet.
_FIRST_EXTENSIONS = ("numpy", "ml_dtypes", "pydantic_core")


def main() -> None:
    """The entry point."""
    # A CI runner's SIGTERM gets the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed by the shell.
            setattr(sys, name, io.StringIO())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from dispatcher.cli.app import app

        app(prog_name="dispatcher")
    except KeyboardInterrupt:
        _end(INTERRUPTED, "interrupted")
    except OSError as error:  # From the help or the version: a command reports its own.
        _end(BAD_INPUT, f"cannot write the output: {error.strerror}")
    finally:
        _drop_unwritable_output()


def _interrupt(number: int, frame: FrameType | None) -> None:
    """An extension that is loading would print the `KeyboardInterrupt`, and raise an `ImportError`."""
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in _FIRST_EXTENSIONS:
            with suppress(OSError):
                os.write(2, b"error: interrupted\n")
            os._exit(INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt


def _end(status: int, message: str) -> None:
    with suppress(OSError):
        print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def _drop_unwritable_output() -> None:
    """Python would try it again as it exits, and replace the exit status with its own."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
