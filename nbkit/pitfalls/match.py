"""Name the pitfalls in a log. `catalogue.toml` holds them, and explains how its signs are written."""

import functools
import html
import os
import re
import textwrap
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

from .logs import SIZE_LIMIT, read_log, refuse_unless_a_log

CONFIDENCES = ("certain", "likely", "possible")

# Every repeat is bounded or cannot fail, so that the time stays linear.
_ESCAPE = re.compile(r"\\{1,8}(?:u([\da-f]{4})|([nrt])(?![\w.\\-]{0,100}\.py))")  # JSON's; not in a Windows path
_STYLE = re.compile(
    r"\x1b(?:\[[\d;?]{0,30}[A-Za-z]|\(B)|(?:\\x1b|[\\#]033|\^\[)?\[\d[\d;]{0,30}m"  # a colour code
    r"|</?(?:span|font|b|i|pre|code|div|p)(?: [^<>]{0,300})?>"
)
_ENTITY = re.compile(r"&(?:amp;){0,3}(#?\w{2,6};)")
_BREAK = re.compile(r'\r\n?|<br ?/?>|",\n {0,20}"')  # the last one in a notebook's file
_PREFIX = r"""
    \[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}Z?\]?   # a timestamp
  | [\w.-]{0,60}\d:(?=\s)                      # the host under pdsh, the task under srun
  | \([\w ]{1,60}pid=[^)\n]{1,60}\)            # a Ray worker
  | [\w.-]{1,60}\d\ {1,20}\|                   # a container
"""
_ANY_PREFIX = re.compile(rf"(?<![^\s>])(?:{_PREFIX})", re.VERBOSE)
# At the start of a line, more counts as a prefix: anything in brackets, any host, pytest's E.
_LEADER = r"\[[^\]\n]{1,60}\](?:<std...>)?:?(?![,)]) | [a-z.-]{1,60}:(?=\s) | E\ {3,8}"
_LINE = re.compile(rf"^((?:[ \t>]{{0,8}}(?:{_PREFIX}|{_LEADER})){{0,4}})(.+)", re.MULTILINE | re.VERBOSE)
# How a rank's output starts: torch's prefix, a log line, a frame, its line of code.
_OTHER_LINE = re.compile(r'\[rank\d|\[\d{4}-\d\d-|\[[EW][\d ]|File "|Traceback \(|(?<! ) {4,5}\w')
_LINE_END = re.compile(r" \w{1,60}\.py:\d{1,6} {0,8}$", re.MULTILINE)  # the last column of rich's log handler
_BAR = re.compile(r"(?m)(?:^[\w ]{1,40}: {1,3})?\d{1,3}%\|[^|\n]{0,300}\|[^\[\n]{0,40}\[[^\]\n]{0,200}\]")
_OWN_WORDS = re.compile(r"ZeRO pitfalls?(?: [a-z0-9-]+ \(|: one of).*(?:\n  .*)*")  # what `explain` wrote
_UNREAD = re.compile(r"[^a-z0-9,()\[\]]+")
_RANK = re.compile(r"\[(?:rank|default)\d{1,6}\]|\[\d{1,6},\d{1,6}\]std(?:err|out)")


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Describe one pitfall. `confidence` is `"certain"`, `"likely"` or `"possible"`; `notebook` may be None.

    >>> nbkit.diagnose("RuntimeError: 'weight' must be 2-D")[0].fix
    """

    id: str
    confidence: str
    cause: str
    fix: str
    releases: str
    notebook: str | None

    def __repr__(self) -> str:
        parts = {"Cause": self.cause, "Fix": self.fix, "Releases": self.releases, "Notebook": self.notebook}
        lines = [_indented(f"{name}: {text}") for name, text in parts.items() if text]
        return "\n".join([f"ZeRO pitfall {self.id} ({self.confidence})", *lines])


def _indented(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)


@functools.cache
def catalogue() -> dict[str, Any]:
    """Return the content of `catalogue.toml`."""
    return tomllib.loads((resources.files(__package__) / "catalogue.toml").read_text(encoding="utf-8"))


def _plain(log: str) -> str:
    """Return the log without escapes, colours, HTML, progress bars and our own diagnosis."""
    log = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " " if escape[2] == "t" else "\n", log)
    log = _ENTITY.sub(lambda entity: html.unescape(f"&{entity[1]}"), _STYLE.sub("", log))
    log = _OWN_WORDS.sub("ZeRO-3", _BREAK.sub("\n", log))
    return _BAR.sub("", _LINE_END.sub("", log))


def _essence(text: str) -> str:
    """Lowercase, drop torch's prefix, and keep letters, digits, commas and brackets, so that wrapped logs match."""
    return _RANK.sub("", _UNREAD.sub("", text.lower()))


def _untangled(log: str) -> str:
    """Join each rank's lines, without the frames and log lines by which another rank may have cut a message."""
    ranks: dict[str, list[str]] = {}
    for prefix, line in _LINE.findall(log):
        own, *other = _OTHER_LINE.split(line, maxsplit=1)
        # The rest of a line that was cut comes with the launcher's prefix, but not with torch's.
        ranks.setdefault(_essence(prefix) if other else _UNREAD.sub("", prefix.lower()), []).append(own)
    return "".join(line for lines in ranks.values() for line in lines)


@functools.cache
def _pattern(phrase: str) -> re.Pattern:
    """Compile a phrase of the catalogue, to match text that `_essence` returned."""
    marks = {"…": ".{0,120}?", "#": r"\d{1,20}", "^": "^", "$": "$"}
    parts = re.split("([…#^$])", phrase.lower())
    return re.compile("".join(marks.get(part) or re.escape(_UNREAD.sub("", part)) for part in parts), re.MULTILINE)


def _matches(log: str) -> list[Diagnosis]:
    """Return the pitfalls whose signs are in the log, best first."""
    log = _plain(log)
    essence = f"{_essence(_ANY_PREFIX.sub('', log))}\n{_essence(_untangled(log))}"  # a phrase may be in either reading

    @functools.cache
    def find(term: str) -> int | None:
        """Return where a term first occurs in the log, or None."""
        if term.startswith("!"):
            return 0 if find(term[1:]) is None else None
        if term.startswith("@") or " | " in term:
            choices = term.split(" | ") if " | " in term else catalogue()["words"][term[1:]]
            return min((at for at in map(find, choices) if at is not None), default=None)
        return match.start() if (match := _pattern(term).search(essence)) else None

    if find("@other-framework") is not None and find("@zero") is None:
        return []
    found = []
    for name, entry in catalogue()["pitfall"].items():
        for level, confidence in enumerate(CONFIDENCES):
            signs = [sign.split(" & ") for sign in entry.get(confidence, ())]
            if places := [find(terms[0]) or 0 for terms in signs if all(find(term) is not None for term in terms)]:
                texts = entry["cause"], entry["fix"], entry["releases"], entry.get("notebook")
                found.append((level, min(places), Diagnosis(name, confidence, *texts)))
                break
    found.sort(key=lambda match: match[:2])  # of two errors, the earlier one is more often the cause
    # A rank that fails leaves the others to time out, so "possible" matches are dropped beside a certain one.
    return [match for *_, match in found if found[0][0] > 0 or match.confidence != "possible"]


def diagnose(text: str | os.PathLike | BaseException) -> list[Diagnosis]:
    """Return the known pitfalls in a pasted log, a log file or an exception, best first.

    An empty list means that the log was read and none matches. A missing, empty or binary file raises `SetupError`.
    Each has `id`, `confidence`, `cause`, `fix`, `releases` and `notebook`. A log may have 20 million characters.

    >>> nbkit.diagnose("RuntimeError: 'weight' must be 2-D")[0].id
    'ungathered-access'
    """
    log, path = read_log(text)
    found = _matches(log)
    if not found:
        refuse_unless_a_log(log, path)
    return found


def explain(text: str) -> str:
    """Return a paragraph to add to the message of an error from ranks, or `""` if it is no known pitfall."""
    found = _matches(f"{text[-SIZE_LIMIT:]}\nDeepSpeed")  # a rank's traceback need not name DeepSpeed
    best = [match for match in found if match.confidence == found[0].confidence]
    if len(best) < 2:
        return repr(best[0]) if best else ""
    lines = [_indented(f"{match.id}: {match.cause}") for match in best]
    return "\n".join(["ZeRO pitfalls: one of these may be the cause. nbkit.diagnose(error) has the fixes.", *lines])
