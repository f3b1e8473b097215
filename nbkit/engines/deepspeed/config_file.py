"""Read a user's config: DeepSpeed's JSON, or accelerate's YAML."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hjson
import yaml

from ...errors import Finding, SetupError
from . import accelerate_file

SIZE_LIMIT = 1_000_000
TOKEN_LIMIT, DEPTH_LIMIT = 20_000, 20
_SECTIONS = ("zero_optimization", "fp16", "bf16", "bfloat16", "optimizer", "scheduler", "tensor_parallel")  # we edit
_ACCELERATES = ("compute_environment", "deepspeed_config", "distributed_type")
_NO_SECTION = 'The DeepSpeed config has "{}": {!r}, where an object {{...}} belongs.'


@dataclass
class Source:
    """A DeepSpeed config, and what reading it brought to light."""

    config: dict[str, Any] = field(default_factory=dict)
    launcher: dict[str, Any] | None = None  # accelerate's file, if the config came from one
    findings: list[Finding] = field(default_factory=list)
    doubts: list[Finding] = field(default_factory=list)  # findings that leave open what the user meant


def leaves(config: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value with its dotted key."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def put(config: dict, key: str, value: Any) -> None:
    """Set a dotted key, and make the sections that it lacks."""
    *sections, last = key.split(".")
    for name in sections:
        config[name] = config.get(name) or {}
        if not isinstance(config := config[name], dict):
            raise SetupError(_NO_SECTION.format(name, config))
    config[last] = value


def _plain(value: Any) -> Any:
    """A copy that shares nothing. It is bounded, since YAML's aliases let a small file describe a huge value."""
    pieces = list(itertools.islice(json.JSONEncoder(default=os.fspath).iterencode(value), TOKEN_LIMIT))
    depths = itertools.accumulate((piece[-1] in "[{") - (piece in "]}") for piece in pieces)
    if len(pieces) == TOKEN_LIMIT or max(depths) > DEPTH_LIMIT:
        raise ValueError("it is far larger or deeper than any config")
    return json.loads("".join(pieces))


def _parse(path: Path, source: Source) -> Any:
    with open(path, "rb") as file:
        raw = file.read(SIZE_LIMIT + 1)
    if len(raw) > SIZE_LIMIT:
        raise ValueError(f"it is over {SIZE_LIMIT:,} bytes, far more than any config")
    text = raw.decode(encoding := json.detect_encoding(raw))
    if not encoding.startswith("utf-8"):
        message = f"{path.name} is {encoding.upper()}, which neither DeepSpeed nor accelerate reads. Save it as UTF-8."
        source.findings.append(Finding("", "error", message))
    if text.lstrip().startswith("```"):
        raise ValueError("it is inside a Markdown fence; delete the lines with ```")
    if placeholder := re.search(r":[ \t]*(\$\{\w+\})", text):
        raise ValueError(f"it is a template; replace {placeholder[1]} and its like with values")

    def mapping(pairs: list[tuple[str, Any]]) -> dict:
        for key in (key for key, count in Counter(key for key, _ in pairs).items() if count > 1):
            message = f"The key {key!r} appears twice. DeepSpeed rejects that in a file; accelerate takes the last."
            source.doubts.append(Finding(str(key), "warning", message))
        return dict(pairs)

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict:
            mapping([(str(key.value), None) for key, _ in node.value])
            return super().construct_mapping(node, deep)

    if path.suffix.lower() in (".yml", ".yaml") or re.search(f"^({'|'.join(_ACCELERATES)}):", text, re.MULTILINE):
        Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+(\.\d+)?[eE][-+]?\d+$"), "0123456789")
        config = yaml.load(text, Loader)
    else:
        config = hjson.loads(text, object_pairs_hook=mapping)  # as DeepSpeed does: comments, trailing commas
    if isinstance(config, dict) and not config.keys() & _ACCELERATES and encoding.startswith("utf-8"):
        try:
            json.loads(raw.decode())
        except json.JSONDecodeError as error:
            message = (
                f"{path.name} is not strict JSON, so the Trainer and accelerate reject it: {error}. "
                "Remove comments, trailing commas and any byte order mark, and quote every key and text."
            )
            source.findings.append(Finding("", "warning", message))
    return config


def _read(given: str | os.PathLike | Mapping, source: Source) -> dict:
    name = "The config" + ("" if isinstance(given, Mapping) else f" {os.fspath(given)[:200]}")
    try:
        config = _plain(dict(given) if isinstance(given, Mapping) else _parse(Path(given).expanduser(), source))
    except (OSError, ValueError, TypeError, IndexError, OverflowError, RecursionError, yaml.YAMLError) as error:
        reason = " ".join(
            str(getattr(error, "strerror", None) or error).replace('in "<unicode string>",', "at").split()
        )
        raise SetupError(f"{name} cannot be read: {reason[:400]}.") from None
    if not isinstance(config, dict) or not (config or isinstance(given, Mapping)):
        raise SetupError(f'{name} holds no JSON object, such as {{"zero_optimization": {{"stage": 3}}}}.')
    return config


def load(given: str | os.PathLike | Mapping) -> Source:
    """Raises `SetupError` only if there is no config to be had."""
    source = Source()
    source.config = _read(given, source)
    if not source.config.keys() & _ACCELERATES:
        return source
    source.launcher, source.config = source.config, {}
    source.doubts += accelerate_file.doubts(source.launcher)
    if file := accelerate_file.settings(source.launcher).get("deepspeed_config_file"):
        # accelerate looks where it is launched, which is often the YAML's folder or one above it.
        folders = [Path(), *([] if isinstance(given, Mapping) else Path(given).expanduser().absolute().parents)]
        places = [folder / str(file) for folder in folders]
        source.config = _read(next(filter(os.path.exists, places), places[0]), source)
    else:
        for key, value in accelerate_file.translate(source.launcher):
            put(source.config, key, value)
    return source


def read_config(given: str | os.PathLike | Mapping) -> dict:
    """The DeepSpeed config for a `Setup`. Its keys are checked at launch, where DeepSpeed can be asked."""
    source = load(given)
    if source.doubts:
        raise SetupError(f"The config is refused. {source.doubts[0].message}")
    for key in _SECTIONS:
        if not isinstance(value := source.config.get(key, {}), dict):
            raise SetupError(_NO_SECTION.format(key, value))
    return source.config


def own_copy(given: Mapping) -> dict:
    """Return a dict for a `Setup` to keep: DeepSpeed's config, or accelerate's if it names a file to read again."""
    source = load(given)
    if source.launcher and accelerate_file.settings(source.launcher).get("deepspeed_config_file"):
        return source.launcher
    return source.config
