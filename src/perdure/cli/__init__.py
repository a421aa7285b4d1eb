"""The `perdure` command. A module that declares a command imports what does the work only when it is called."""

from perdure.cli.app import main

__all__ = ["main"]
