"""A command line as it is typed on a laptop, with its results where the head keeps them."""

import posixpath
from pathlib import Path

LONG = ("run", "tune", "apply", "links")
_READING = ("apply", "report", "compare", "predict")
_VERBS = (*LONG, *_READING, "plan", "init", "--help", "--version")
_SWITCHES = ("--fail-on-lines", "--help")  # of the commands that read; their other options take a value


def own(words: list[str]) -> list[str]:
    """Without the training's command."""
    return words[: words.index("--")] if "--" in words else words


def _under(results: str, path: str) -> str:
    if "://" in path or path.startswith(("/", "~")):
        return path
    parts = [part for part in posixpath.normpath(path).split("/") if part not in (".", "..")]
    return "/".join([results.rstrip("/"), *(parts[1:] if parts[:1] == ["results"] else parts)])


def on_head(words: list[str], results: str, local: str) -> list[str]:
    """`results` may be an object store. `local` is the folder for files that must be on a disk."""
    verb, *rest = words if words and words[0] in _VERBS else ["run", *words]
    typed = [part for word in own(rest) for part in (word.split("=", 1) if word.startswith("--") else [word])]
    found = [verb]
    for before, word in zip(["", *typed], typed, strict=False):
        is_value = before.startswith("--") and before not in _SWITCHES
        if before == "--out":
            word = _under(local if verb == "links" else results, word)
        elif before == "--links":
            word = "+".join(_stored(local, each) if each.endswith(".json") else each for each in word.split("+"))
        elif verb in _READING and not is_value and not word.startswith("-"):
            word = _stored(results, word)
        found.append(word)
    if verb == "links" and "--out" not in found:
        found += ["--out", _under(local, "links.json")]
    if verb == "apply" and "--address" not in found:
        found += ["--address", "auto"]
    return found + rest[len(own(rest)) :]


def _stored(results: str, path: str) -> str:
    """What the study itself has by that name, such as a recipe that was committed, comes second."""
    stored = _under(results, path)
    return path if Path(path).exists() and not Path(stored).exists() else stored
