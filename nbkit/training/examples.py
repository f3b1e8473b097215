"""Turn one of the user's examples into a row of the forward's arguments: tokenize its text or its messages."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import transformers

from ..config.setup import Setup
from ..errors import SetupError

MAX_TOKENS = 512
Notes = dict[str, str]  # by topic, a sentence on something that does not reach the model as it was given
_FOR_THE_TEMPLATE = ("tools", "documents")


@functools.cache
def _tokenizer(source: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(Setup(source).source)


def length(value: Any) -> int | None:
    """Return the length of a list, an array or a tensor; None for anything else."""
    return len(value) if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0 else None


def as_row(example: Any, source: str | None, notes: Notes) -> dict[str, Any]:
    """Return the example with `input_ids` in place of its text or messages. Its other keys are kept."""
    if isinstance(example, str):
        example = {"text": example}
    elif not isinstance(example, Mapping):
        is_chat = length(example) and isinstance(example[0], Mapping)
        example = {"messages" if is_chat else "input_ids": example}
    row = {key: value for key, value in example.items() if value is not None}  # a Dataset fills gaps with None
    if "input_ids" in row or not (isinstance(row.get("text"), str) or "messages" in row):
        return row
    if source is None:
        raise SetupError("This model came with no tokenizer, so data cannot be text. Pass lists of token ids.")
    tokenizer, is_text = _tokenizer(source), isinstance(row.get("text"), str)
    text = row.pop("text") if is_text else _render(row, tokenizer, notes)
    # A chat template writes its own special tokens.
    encoded = tokenizer(text, add_special_tokens=is_text, return_special_tokens_mask=True, verbose=False)
    ids = encoded["input_ids"]
    start, end = _without_doubles(ids, encoded["special_tokens_mask"])
    if end - start > MAX_TOKENS:
        notes.setdefault(
            "cut",
            f"An example of {end - start:,} tokens is cut to its first {MAX_TOKENS}, like any longer text or "
            "conversation. To keep them whole, pass their input_ids.",
        )
        end = start + MAX_TOKENS
    row["input_ids"] = ids
    return {key: value[start:end] if length(value) == len(ids) else value for key, value in row.items()}


def _without_doubles(ids: list[int], added: list[int]) -> tuple[int, int]:
    """Return the range of `ids` without a first or last token that the tokenizer added though the text had it."""
    start, end = 0, len(ids)
    if len(ids) > 1 and added[0] and not added[1] and ids[0] == ids[1]:
        start += 1
    if len(ids) > 1 and added[-1] and not added[-2] and ids[-1] == ids[-2]:
        end -= 1
    return start, end


def _render(row: dict[str, Any], tokenizer: Any, notes: Notes) -> str:
    """Apply the chat template as TRL does, and note the keys that it ignores. Removes what it uses from `row`."""
    given = row.pop("messages")
    if not length(given) or not all(isinstance(message, Mapping) for message in given):
        raise SetupError(f"messages should be a list of dicts with a role and a content, and this is {given!r:.80}.")
    messages = [{k: v for k, v in message.items() if v is not None or k == "content"} for message in given]
    options = {key: row.pop(key) for key in _FOR_THE_TEMPLATE if key in row}
    if isinstance(options.get("tools"), str):  # JSON, as a Dataset stores tools of different shapes
        try:
            options["tools"] = json.loads(options["tools"] or "[]")
        except ValueError as error:
            raise SetupError(f"tools should be a list or its JSON, and this text is not JSON: {error}.") from None
    options = {key: value for key, value in options.items() if not _is_empty(value)}
    options |= row.pop("chat_template_kwargs", {})
    if not (tokenizer.chat_template or options.get("chat_template")):
        raise SetupError("This model's tokenizer has no chat template, so data cannot be messages. Pass text.")
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)

    ignored = []
    for key in _FOR_THE_TEMPLATE:
        fewer = {name: value for name, value in options.items() if name != key}
        if key in options and _renders_as(text, tokenizer, messages, fewer):
            ignored.append(key)
    filled = (key for message in messages for key, value in message.items() if not _is_empty(value))
    for key in dict.fromkeys(filled):
        without = [{name: value for name, value in message.items() if name != key} for message in messages]
        if key not in ("role", "content") and _renders_as(text, tokenizer, without, options):
            ignored.append(key)
    for key in ignored:
        notes[f"template {key}"] = (
            f"The chat template ignores {key!r}, so it does not reach the model. Use a tokenizer whose template "
            "writes it, or pass the conversation as text."
        )
    return text


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | tuple | Mapping) and not value


def _renders_as(text: str, tokenizer: Any, messages: list[dict], options: dict[str, Any]) -> bool:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options) == text
    except Exception:  # a template can fail in any way without a key that it needs
        return False
