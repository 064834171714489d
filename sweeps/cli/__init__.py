"""The command line, and all that is printed."""

from scalesweep.sweeps.cli.commands import main

__all__ = ["main"]
