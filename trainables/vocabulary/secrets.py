"""Masks passwords, keys and tokens in all that is stored or shown. One is known by its name, its form or its place."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

MASK = "***"
_NOT_SECRET = (
    "pad",
    "eos",
    "bos",
    "unk",
    "cls",
    "sep",
    "mask",
    "per",
    "start",
    "end",
    "special",
    "next",
    "class",
    "max",
)
_OWNERS = "api|access|secret|private|auth|account|license|client|app|wandb|comet|neptune|hf|openai"
_ENDING = (
    "(?:" + "".join(f"(?<!{word}[-_])" for word in _NOT_SECRET) + "token"
    f"|secret|passw(?:or)?d|passphrase|credentials?|(?:{_OWNERS})[-_.]?key|(?-i:_KEY)"
    r"|(?<=[-_.])(?:pwd|pw)|(?-i:\bpwd)|(?<=--)(?:key|pass)|(?<=param_)key|(?:db|user|smtp)[-_.]?pass|webhook(?:[-_]?ur[il])?)"
)
_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s'",;&)}\]]+)"""
_NO_VALUE = r"(?!(?:none|null|true|false)\b|[{$]|\*\*\*)"
# Each keeps its first group, and masks the rest.
_PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(://[^\s/:@]*:)[^\s'\"]*(?=@)",
        r"((?<!abfs)(?<!abfss)://)[^\s/:@'\"]+(?=@)",  # Azure puts a container there
        # Whoever has a webhook's path can post to it.
        r"(://(?:hooks?\.|[\w.-]*webhook)[\w.:-]*/)[^\s'\"]+",
        r"(://[^\s'\"]*?/(?:(?:web)?hooks?2?|bot(?=\d+:)|trigger)/?)(?<=[/t])[^\s'\"]+",
        r"([?&;](?:password|pwd|secret_key|token|sig|signature|x-amz-signature|key)=)[^\s&;'\"]+",
        r"(\bbearer +|\bauthorization['\"]?: *['\"]?(?:basic|token) +)[\w.~+/=-]{4,}",
        rf"({_ENDING}=){_NO_VALUE}{_VALUE}",
        rf"({_ENDING}['\"]?\]? *[:=] *)(?=['\"]){_VALUE}",
        rf"((?<!\S)--?[\w.-]{{0,60}}{_ENDING} +)(?!-){_NO_VALUE}{_VALUE}",
        r"(\bkey *= *['\"])[\w-]{20,}",
        r"()\b(?-i:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})",
    )
]
_SHORTEST = 6  # of a value that is masked wherever it stands; a shorter one may be any word or number
_known: set[str] = set()


def is_secret(name: str) -> bool:
    return bool(re.search(f"{_ENDING}$", name, re.I)) or name == "key"


def remember(texts: Iterable[str]) -> None:
    """The secrets in these will be masked even where a script prints them bare."""
    for text in texts:
        found = (match[0][len(match[1]) :].strip("'\"") for each in _PATTERNS for match in each.finditer(text))
        _known.update(value for value in found if len(value) >= _SHORTEST and MASK not in value)


def redact(text: str) -> str:
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    for value in sorted(_known, key=len, reverse=True):
        text = text.replace(value, MASK)
    return text


def masked(name: str, value: Any) -> Any:
    """A setting's value. A secret keeps four digits of its hash, so that points that differ in it stay apart."""
    if value is not None and not isinstance(value, bool) and is_secret(name):
        return MASK + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:4]
    if isinstance(value, dict):
        return {key: masked(key, each) for key, each in value.items()}
    if isinstance(value, list):
        return [masked("", each) for each in value]
    return redact(value) if isinstance(value, str) else value
