"""Pass on a rank's stdout and stderr live, but never faster than a notebook can show them."""

import io
import os
import re
import sys
import time
from typing import Any, BinaryIO

BURST = 100_000  # characters that a request may print at once
RATE = 2_000  # characters a second after that
TAIL = 2_000  # of what is left out, the end is kept
_GLOO_GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to .*\n")  # torch 2.8 prints it for every new group


class Stream(io.TextIOBase):
    """A replacement for `sys.stdout`. It is installed before the imports, so every log handler writes through it."""

    encoding = "utf-8"

    def __init__(self, target: Any) -> None:
        self.target = target
        self.native = target
        self.begin()

    def begin(self) -> None:
        """Start a request, with a full allowance of characters."""
        self.used = False
        self._allowance, self._since, self._dropped, self._tail = float(BURST), time.monotonic(), 0, ""

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self.used = True
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + (now - self._since) * RATE)
        self._since = now
        if self._dropped and self._allowance > 5 * TAIL:
            self._resume()
        room = 0 if self._dropped else int(self._allowance)
        if room:
            self._allowance -= self.target.write(text[:room]) or 0
        if len(text) > room:
            self._dropped += len(text) - room
            self._tail = (self._tail + text[room:][-TAIL:])[-TAIL:]
        return len(text)

    def _resume(self) -> None:
        """Write the end of what was left out, and how much that was."""
        if self._dropped > TAIL:
            self._tail = self._tail.partition("\n")[2] or self._tail
            self.target.write(f"\n… {self._dropped - len(self._tail):,} characters of output left out …\n")
        self.target.write(self._tail)
        self._allowance -= len(self._tail)
        self._dropped, self._tail = 0, ""

    def end(self) -> None:
        if self._dropped:
            self._resume()
        if self.used:
            self.target.flush()

    def fileno(self) -> int:
        return self.native.fileno()

    @property
    def buffer(self) -> Any:
        return self.native.buffer


stdout, stderr = Stream(sys.stdout), Stream(sys.stderr)


def install() -> None:
    sys.stdout, sys.stderr = stdout, stderr


def read_native(log: BinaryIO) -> str:
    """Take what C code and subprocesses have written to a rank's descriptors 1 and 2 (its end, if it is long)."""
    size = log.seek(0, os.SEEK_END)
    log.seek(max(0, size - BURST // 2))
    text = log.read(BURST // 2).decode(errors="replace")
    text = _GLOO_GREETING.sub("", text)
    if size:
        log.truncate(0)
    return text if size <= BURST // 2 else f"… {size - BURST // 2:,} bytes of output left out …\n{text}"
