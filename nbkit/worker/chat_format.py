"""Settle a study's chat template and tokens, and check its data and settings, before anything trains."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer
from transformers.utils.hub import cached_file

from ..config.chats import Chat
from ..config.setup import Setup
from ..config.study import ChatFormat
from ..config.tiny import CHATML
from ..errors import SetupError, suggest
from .ceiling import special_tokens
from .survey import skeleton, weight_files

_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]


def render(tokenizer: Any, messages: list[dict], **options: Any) -> str:
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def _add_tokens(tokenizer: Any, tokens: Any) -> None:
    tokenizer.add_tokens(list(tokens), special_tokens=True)


def tokenizer_for(source: str, chat: ChatFormat, end_token: str) -> Any:
    """The model's tokenizer, with the study's tokens and a template whose turns end in `end_token`."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    _add_tokens(tokenizer, chat.added)
    tokenizer.chat_template = chat.template.replace(chat.template_end, end_token)
    if tokenizer.eos_token in (None, chat.template_end):  # a template may write `eos_token`
        tokenizer.eos_token = end_token
    return tokenizer


def _fingerprint(source: str, tokenizer: Any) -> str:
    """Samples of each weight file, since reading a large model whole would take minutes."""
    digest = hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode())
    for path in (cached_file(source, "config.json"), *weight_files(source)):
        with open(path, "rb") as file:
            for offset in range(0, (size := Path(path).stat().st_size), max(size // 1024, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def _rendered(tokenizer: Any, where: str, messages: list[dict]) -> str:
    try:
        return render(tokenizer, messages)
    except jinja2.TemplateError as error:
        raise SetupError(f"The chat template fails on {where}: {error}") from None


def _module_name(model: Any, module: Any) -> str:
    return next(name for name, other in model.named_modules() if other is module).rpartition(".")[2]


def settle(
    setup: Setup, template: str | None, end: str | None, known: str | None, chats: list[Chat], answers: list[str]
) -> ChatFormat:
    try:
        tokenizer, notes = AutoTokenizer.from_pretrained(setup.source), []
    except (OSError, ValueError) as error:
        raise SetupError(f"{setup.model_name} has no tokenizer that loads: {str(error).splitlines()[0]}") from None
    fingerprint, vocabulary = _fingerprint(setup.source, tokenizer), tokenizer.get_vocab()
    if not (template or tokenizer.chat_template):
        notes.append("The tokenizer has no chat template, so the study uses ChatML. `chat_template=` gives another.")
    tokenizer.chat_template = template or (tokenizer.get_chat_template() if tokenizer.chat_template else CHATML)
    probe = _rendered(tokenizer, "a question and its reply", _PROBE)
    wanted = dict.fromkeys([*re.findall(r"<\|[\w-]+\|>", probe), *filter(None, [end])])
    if added := tuple(token for token in wanted if token not in vocabulary):
        notes.append(f"The tokenizer lacks {', '.join(added)}; each gets a row that starts as the mean of the others.")
        _add_tokens(tokenizer, added)

    after_reply = probe.rpartition("Reply")[2]
    special = special_tokens(tokenizer)
    closers = [special[i] for i in tokenizer.encode(after_reply, add_special_tokens=False) if i in special]
    template_end = end if end and end in after_reply else next(iter(closers), None)
    if "Reply" not in probe or template_end is None:
        raise SetupError(
            f"The chat template ends an answer with {after_reply[-40:]!r}, which has no end token. Pass a "
            "chat_template that writes one after each answer, and name it with end_token= if it is not special."
        )
    end = end or template_end
    if known is not None and known not in vocabulary:
        raise SetupError(f"known_end_token={known!r} is not in the tokenizer. {suggest(known, special.values())}")
    for chat in chats:
        _rendered(tokenizer, chat.where, chat.messages)
    in_chat = {i for i in tokenizer.encode(probe.replace(template_end, end), add_special_tokens=False) if i in special}
    model = skeleton(setup)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return ChatFormat(
        template=tokenizer.chat_template,
        end_token=end,
        template_end=template_end,
        known_end_token=known or (tokenizer.eos_token if tokenizer.eos_token != end else None),
        added=added,
        token_ids=tuple(sorted(in_chat - {tokenizer.unk_token_id} | {tokenizer.convert_tokens_to_ids(end)})),
        embedding=_module_name(model, embedding),
        head=_module_name(model, head),
        tied=embedding.weight is head.weight,
        fingerprint=fingerprint,
        longest_answer=max(map(len, tokenizer(answers, add_special_tokens=False)["input_ids"])),
        notes=tuple(notes),
    )


def check_sft(names: list[str]) -> None:
    from trl import SFTConfig

    valid = [field.name for field in dataclasses.fields(SFTConfig) if field.init]
    for name in names:
        if name not in valid:
            raise SetupError(f"SFTConfig has no {name!r}. {suggest(name, valid)}")
