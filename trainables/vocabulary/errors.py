"""The errors that reach a user as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause and the fix."""


class SweepError(RuntimeError):
    """The sweep cannot go on for a reason outside its input, such as a full disk."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """The likeliest meaning of a misspelt word, or else all that it could have been."""
    known = list(choices)
    close = difflib.get_close_matches(str(word).lower().replace("-", "_"), known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Use one of: {', '.join(known)}."
