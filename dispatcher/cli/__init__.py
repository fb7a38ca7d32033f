"""The `dispatcher` command."""

from dispatcher.cli.app import app, main

__all__ = ["app", "main"]
