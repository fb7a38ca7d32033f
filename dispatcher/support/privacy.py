"""Takes out of a message what tells whose machine it came from."""

from __future__ import annotations

import getpass
import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

_QUOTED_PATH = re.compile(r"""(['"])(?:[A-Za-z]:\\|[.~]*/)[^'"\n]*\1""")
# Not the slash of "GB/s", nor a relative name such as "arch/matrix.h", which is ours.
_PATH = re.compile(
    r"""(?<![\w.)\]]) (-[A-Za-z]+)?  # An option may touch it, as in -I/opt.
    (?: [A-Za-z]:\\ | ~\w*/ | \.*/ ) [^\s:,;'"()]+
    (?:  # Folders with spaces or punctuation in their names.
        (?: [ ][^-\s:,;'"()/][^\s:,;'"()/]* ){0,2}
        (?: [:,;'][^\s:,;'"()/]+ | [ ]?\(\w[^()/\n]*\)[^\s:,;'"()/]* )*
        / [^\s:,;'"()]*+
    )*
    """,
    re.VERBOSE,
)
_ADDRESS = re.compile(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?![\w.])")


def scrubber() -> Callable[[str], str]:
    """Folders that we know go first, since a pattern cannot tell where one with a space ends."""
    folders = {os.path.expanduser("~"), tempfile.gettempdir(), sys.prefix, *sys.path}  # noqa: PTH111
    folders |= {
        value for name, value in os.environ.items() if name.startswith(("DISPATCHER_", "XDG_", "ROCM_"))
    }
    names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
    with suppress(OSError):
        folders.add(os.getcwd())  # noqa: PTH109
    with suppress(OSError, KeyError):
        names.add(getpass.getuser())
    known = sorted(
        (folder for folder in folders if folder.startswith("/") and folder != "/"), key=len, reverse=True
    )
    words = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)"
    name = re.compile(rf"(?<![A-Za-z0-9])(?:{words})(?![A-Za-z0-9])", re.IGNORECASE)

    def scrub(text: str) -> str:
        for folder in known:
            text = text.replace(folder, "/folder")
        text = _PATH.sub(r"\1<path>", _QUOTED_PATH.sub("<path>", text))
        return name.sub("<name>", _ADDRESS.sub("<address>", text))

    return scrub
