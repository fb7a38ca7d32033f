"""The file of what `dispatcher tune` has found: JSON, with the winners of any number of GPUs.

Users keep it and share it. Another meaning of any field needs another `VERSION`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import TypeAdapter, ValidationError

from dispatcher.errors import InputError
from dispatcher.support.files import Kind, check_destinations, whole_file

VERSION = 1
VARIABLE = "DISPATCHER_TUNING"
_VERSION_KEY = "dispatcher-tuning"
TUNING = Kind.starting("a tuning file", rb'(\xef\xbb\xbf)?\s*\{.*"%s":' % _VERSION_KEY.encode())


@dataclass(frozen=True)
class Scope:
    """The calls that a winner is for."""

    gpu: str
    config: dict[str, Any]
    tensors: dict[str, str]
    sizes: dict[str, int | str]
    """A number stands for all above its half. A string is exact."""


@dataclass(frozen=True)
class Winner:
    scope: Scope
    variant: str
    picks: dict[str, dict[str, bool | int | float | str]]
    """By the name of the `Offer`."""
    usual_variant: str
    """The one that routing chose. Where it chooses another, the call is of a kind that was not timed."""
    microseconds: float
    usual_microseconds: float | None
    compiler: str
    sources: dict[str, str]
    """For each kernel, a digest of the files that it was compiled from, and of `picks`."""


def tuning_path() -> Path | None:
    """None where it is turned off."""
    chosen = os.environ.get(VARIABLE, "").strip()
    if not chosen:
        return platformdirs.user_data_path("kernel-dispatcher") / "tuning.json"
    return None if chosen.lower() == "off" else Path(os.path.expanduser(chosen))  # noqa: PTH111  (No error.)


def read_winners(path: Path) -> list[Winner]:
    """None in a file that is absent or empty. Any fault is an `InputError`."""
    try:
        text = path.read_bytes()
        document = json.loads(text) if text else {_VERSION_KEY: VERSION, "winners": []}
        if (version := document[_VERSION_KEY]) != VERSION:
            raise InputError(f"{path} has version {version!r:.20}, and this release reads {VERSION}")
        return TypeAdapter(list[Winner]).validate_python(document["winners"])
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged, at line {error.lineno}: {error.msg}") from None
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged, at winners.{place}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged, or is no tuning file") from None


def prepare_for_winners(path: Path) -> None:
    """Raises before the work what `store_winner` would raise after it."""
    with suppress(OSError):  # The next step has the message.
        path.parent.mkdir(parents=True, exist_ok=True)
    check_destinations([(path, TUNING)])
    try:
        read_winners(path)
    except InputError as error:
        raise InputError(f"{error}. Remove it, or name another file in {VARIABLE}") from None


def store_winner(path: Path, scope: Scope, winner: Winner | None) -> None:
    """In place of any earlier one for that scope. The others stay, also those that came meanwhile."""
    with _locked(path.resolve().parent):
        before = read_winners(path)
        after = [each for each in before if each.scope != scope] + ([winner] if winner else [])
        if after != before:
            document = {_VERSION_KEY: VERSION, "winners": list(map(asdict, after))}
            with whole_file(path, TUNING) as file:
                file.write(json.dumps(document, indent=1).encode() + b"\n")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import fcntl  # Reading must work where there is none.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
