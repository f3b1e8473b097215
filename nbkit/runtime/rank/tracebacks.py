"""A rank's stack and exceptions as short text."""

import faulthandler
import os
import re
import sys
import threading
import traceback
from pathlib import Path

from ..messages import Failure
from ..pickling import is_users

MESSAGE_LIMIT = 20_000
FRAME_LIMIT = 50
_PLUMBING = re.compile(  # frames that only pass a call on
    r"nbkit/processes/|nbkit/worker/(start|sim|staging|old_deepspeed|gradients|half_steps|trace|script)\.py"
    r"|torch/utils/_contextlib|torch/_dynamo/eval_frame|deepspeed/utils/nvtx|c10d_logger"
    r"|torch/nn/modules/module.py:(_wrapped_call_impl|_call_impl|inner)$"
)


def _short(filename: str) -> str:
    if "/ipykernel_" in filename:
        return "<notebook>"
    roots = [f"{root}/" for root in (*sys.path, Path(__file__).parents[2]) if filename.startswith(f"{root}/")]
    return filename.removeprefix(max(roots, key=len, default=""))


def format_warning(message: object, category: type, filename: str, lineno: int, line: str | None = None) -> str:
    return f"{_short(filename)}:{lineno}: {category.__name__}: {message}\n"


def stack_of(thread: threading.Thread) -> list[traceback.FrameSummary]:
    """Return a thread's innermost 100 frames, innermost first; none if it has ended.

    This uses faulthandler. `sys._current_frames` would hand the calling thread the frames' variables to free, and
    torch has variables that reset thread-local state when they are freed.
    """
    with open(os.memfd_create("stack"), "w+") as dump:
        faulthandler.dump_traceback(dump)
        dump.seek(0)
        blocks = dump.read().split("\n\n")
    block = next((block for block in blocks if f"{thread.ident or 0:x} " in block.partition("\n")[0]), "")
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', block)
    return [
        traceback.FrameSummary(file.encode().decode("unicode_escape"), int(line), name) for file, line, name in found
    ]


def users_line(stack: list[traceback.FrameSummary]) -> str:
    """The innermost line of the user's own code; failing that, the outermost of nbkit's work."""
    own = [f for f in stack if is_users(f.filename)] or [f for f in reversed(stack) if "nbkit/worker/" in f.filename]
    return f"{_short(own[0].filename)}, line {own[0].lineno}: {own[0].line}" if own else ""


def _frames(error: BaseException) -> str:
    kept = [
        traceback.FrameSummary(_short(f.filename), f.lineno, f.name, line=f.line)
        for f in traceback.extract_tb(error.__traceback__)
        if not _PLUMBING.search(f"{f.filename}:{f.name}")
    ]
    lines = traceback.format_list(kept)
    if len(lines) > FRAME_LIMIT:
        lines[FRAME_LIMIT // 2 : -FRAME_LIMIT // 2] = [f"  … {len(lines) - FRAME_LIMIT} frames left out …\n"]
    return "Traceback (most recent call last):\n" + "".join(lines) if lines else ""


def describe(error: BaseException) -> Failure:
    text = _frames(error)
    if cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        text = f"{_frames(cause)}{type(cause).__name__}: {str(cause)[:MESSAGE_LIMIT]}\n\nThat led to:\n\n{text}"
    message = "\n".join([str(error), *getattr(error, "__notes__", [])])
    if len(message) > MESSAGE_LIMIT:
        message = f"{message[:MESSAGE_LIMIT]} … ({len(message):,} characters)"
    return Failure(type(error).__name__, message, text)
