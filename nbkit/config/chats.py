"""Read a user's conversations: JSON Lines of `messages`, a `datasets.Dataset` or a list."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SetupError, one_of

SIZE_LIMIT = 500_000_000  # every rank gets a copy
ROLES = ("system", "user", "assistant", "tool")
_SHAPE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'


class Chat(NamedTuple):
    where: str  # for messages: "line 3 of chats.jsonl"
    messages: list[dict[str, str]]

    @property
    def prompt(self) -> str:
        return json.dumps(self.messages[:-1])


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        if path.stat().st_size > SIZE_LIMIT:
            raise SetupError(f"{path} is over {SIZE_LIMIT // 10**6} MB. A study needs only a sample of it.")
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    for number, line in enumerate(
        io.StringIO(text, newline=None), 1
    ):  # not splitlines: U+2028 may stand inside a string
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            where = f"line {number} of {path.name}"
            try:
                yield where, json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise SetupError(f"{where} is not JSON: {reason}. Each line should be {_SHAPE}.") from None


def _checked(where: str, row: Any) -> Chat:
    messages = row.get("messages") if isinstance(row, Mapping) else None
    if not isinstance(messages, list) or len(messages) < 2:
        raise SetupError(f"{where} has no list of two or more messages. It should be {_SHAPE}.")
    turns = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise SetupError(f'{where}: message {number} needs a "role", and a "content" that is text.')
        if (role := str(message.get("role")).strip().lower()) not in ROLES:
            raise SetupError(f"{where}: message {number} has the role {message.get('role')!r}; use {one_of(ROLES)}.")
        turns.append({"role": role, "content": message["content"]})
    if turns[-1]["role"] != "assistant" or not turns[-1]["content"].strip():
        raise SetupError(f"{where} does not end with an answer from the assistant.")
    return Chat(where, turns)


def read_chats(source: Any, name: str = "data") -> list[Chat]:
    if isinstance(source, str | os.PathLike):
        rows = _lines(Path(source).expanduser())
    elif isinstance(source, Mapping) or not hasattr(source, "__len__"):
        raise SetupError(f"{name} should be a JSON Lines file, a list, or one split of a Dataset.")
    else:
        rows = ((f"row {index} of {name}", row) for index, row in enumerate(source))
    if chats := [_checked(where, row) for where, row in rows]:
        return chats
    raise SetupError(f"{name} has no conversation.")


def split(data: Any, held_out: Any) -> tuple[list[Chat], list[Chat]]:
    """Conversations to train on and to test on, with no prompt in both. A number holds out the last so many."""
    training = read_chats(data)
    if type(held_out) is int:
        by_prompt = {chat.prompt: chat for chat in training}
        if not 0 < held_out < len(by_prompt):
            raise SetupError(f"held_out={held_out}, but data has {len(by_prompt)} different prompts. Hold out fewer.")
        testing = dict(list(by_prompt.items())[-held_out:])
        return [chat for chat in training if chat.prompt not in testing], list(testing.values())
    trained_on = {chat.prompt: chat for chat in training}
    for chat in (chats := read_chats(held_out, "held_out")):
        if chat.prompt in trained_on:
            raise SetupError(f"{chat.where} is held out, but {trained_on[chat.prompt].where} has the same prompt.")
    return training, chats
