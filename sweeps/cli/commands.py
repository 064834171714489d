"""The command line. Each command's heavy imports wait until its input has been checked."""

import importlib.metadata
import signal
import sys
from typing import Annotated

import typer

from scalesweep.sweeps.cli import preparing, reading, running, terminal
from scalesweep.trainables.vocabulary.errors import InputError, SweepError

_INTERRUPTED = 130

app = typer.Typer(
    help="Find the fastest settings for a PyTorch training job, how it scales, and what holds it back.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    running.tune,
    running.apply,
    running.run,
    preparing.plan,
    reading.report,
    reading.compare,
    reading.predict,
    running.links,
    preparing.init,
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        terminal.say(f"scalesweep {importlib.metadata.version('scalesweep')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="scalesweep")
    except (InputError, SweepError) as error:
        terminal.say(f"error: {error}", error=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as ending:
        if ending.code == _INTERRUPTED:
            terminal.say("Interrupted. Finished trials are kept; the same command does the rest.", error=True)
        raise
