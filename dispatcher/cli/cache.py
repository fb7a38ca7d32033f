"""`dispatcher cache`."""

from __future__ import annotations

import typer
from rich.filesize import decimal

from dispatcher.cli.common import Json, guarded, print_json, say
from dispatcher.core.compile.cache import cache_info, clear_cache

command = typer.Typer(help="The compile cache. DISPATCHER_CACHE_DIR moves it.", no_args_is_help=True)


@command.command()
@guarded
def info(as_json: Json = False) -> None:
    """Show where the cache is and how much it holds."""
    found = cache_info()
    if as_json:
        print_json(found)
    else:
        size = f"{decimal(found.bytes)} of at most {decimal(found.max_bytes)}"
        say(f"{found.folder}: {found.entries} kernels, {size}")


@command.command()
@guarded
def clear(as_json: Json = False) -> None:
    """Remove the compiled kernels, and nothing else in the folder."""
    removed = clear_cache()
    if as_json:
        print_json(removed)
    else:
        say(f"Removed {removed.entries} kernels ({decimal(removed.bytes)}) from {removed.folder}")
