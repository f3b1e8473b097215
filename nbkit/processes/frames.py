"""A rank's stack and exceptions as short text."""

import re
import sys
import traceback
from pathlib import Path
from types import FrameType

from .pickling import is_users
from .protocol import Failure

MESSAGE_LIMIT = 20_000
_PLUMBING = re.compile(  # frames that only pass a call on
    r"nbkit/processes/|torch/utils/_contextlib|torch/_dynamo/eval_frame|deepspeed/utils/nvtx|c10d_logger"
    r"|torch/nn/modules/module.py:(_wrapped_call_impl|_call_impl|inner)$"
)


def _short(filename: str) -> str:
    if "/ipykernel_" in filename:
        return "<notebook>"
    roots = [f"{root}/" for root in (*sys.path, Path(__file__).parents[2]) if filename.startswith(f"{root}/")]
    return filename.removeprefix(max(roots, key=len, default=""))


def format_warning(message: object, category: type, filename: str, lineno: int, line: str | None = None) -> str:
    return f"{_short(filename)}:{lineno}: {category.__name__}: {message}\n"


def users_line(frame: FrameType) -> str:
    """The innermost line of the user's own code; failing that, of the model's or of ours."""
    stack = traceback.extract_stack(frame)
    own = [f for f in stack if is_users(f.filename)] or [f for f in stack if "nbkit/worker/" in f.filename]
    return f"{_short(own[-1].filename)}, line {own[-1].lineno}: {own[-1].line}" if own else ""


def _frames(error: BaseException) -> str:
    kept = [
        traceback.FrameSummary(_short(f.filename), f.lineno, f.name, line=f.line)
        for f in traceback.extract_tb(error.__traceback__)
        if not _PLUMBING.search(f"{f.filename}:{f.name}")
    ]
    return "Traceback (most recent call last):\n" + "".join(traceback.format_list(kept)) if kept else ""


def describe(error: BaseException) -> Failure:
    text = _frames(error)
    if cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        text = f"{_frames(cause)}{type(cause).__name__}: {str(cause)[:MESSAGE_LIMIT]}\n\nThat led to:\n\n{text}"
    message = "\n".join([str(error), *getattr(error, "__notes__", [])])
    if len(message) > MESSAGE_LIMIT:
        message = f"{message[:MESSAGE_LIMIT]} … ({len(message):,} characters)"
    return Failure(type(error).__name__, message, text)
