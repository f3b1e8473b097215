"""`Setup` and `Lora`: frozen, validated descriptions of what to build."""

import copy
import dataclasses
import functools
import os
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..engines.deepspeed import config_rules
from ..engines.deepspeed.config_file import own_copy, read_config
from ..errors import SetupError, suggest
from ..models.presets import SHAPES, shape
from ..models.tiny_models import TINY, tiny
from .cache import cache_root
from .validate import Amount, AnyCase, Count, Index, Whole, validated


def _as_list(value: Any) -> Any:
    """Put a lone name in a list, and sort a set, whose order differs between processes."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return [value] if isinstance(value, str) else value


Stage = Annotated[Literal[0, 1, 2, 3], Whole]
Offload = Annotated[Literal["none", "optimizer", "parameters", "both"], AnyCase]
Dtype = Annotated[Literal["fp32", "bf16", "fp16"], AnyCase]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Tokens = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_list)]
_OFFLOADS = {(False, False): "none", (True, False): "optimizer", (False, True): "parameters", (True, True): "both"}
# For each thing that can be offloaded: its section in DeepSpeed's config, and the flag that older configs use.
OFFLOAD_KEYS = {"optimizer": ("offload_optimizer", "cpu_offload"), "parameters": ("offload_param", "cpu_offload_param")}


def _call(name: str, arguments: dict[str, Any], *first: str) -> str:
    written = (f"{key}={list(value) if isinstance(value, tuple) else value!r}" for key, value in arguments.items())
    return f"{name}({', '.join([*first, *written])})"


@dataclass(frozen=True, repr=False)
class Lora:
    """LoRA adapters, under PEFT's own argument names and defaults.

    >>> Lora(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    """

    r: Count = 8
    target_modules: str | tuple[str, ...] | None = None
    modules_to_save: Names | None = None
    trainable_token_indices: tuple[Index, ...] | dict[str, list[Index]] | None = field(default=None, hash=False)
    _: KW_ONLY
    lora_alpha: Amount = 8
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    ensure_weight_tying: bool = False

    def __post_init__(self) -> None:
        for f in dataclasses.fields(self):
            value = validated(f.name, getattr(self, f.name), f.type)
            object.__setattr__(self, f.name, None if value == () and f.name != "target_modules" else value)

    def arguments(self) -> dict[str, Any]:
        """What differs from PEFT's defaults, in lists of its own, since PEFT changes them in place."""
        changed = {f.name: value for f in dataclasses.fields(self) if (value := getattr(self, f.name)) != f.default}
        return {
            name: list(value) if isinstance(value, tuple) else copy.deepcopy(value) for name, value in changed.items()
        }

    def __repr__(self) -> str:
        return _call("Lora", self.arguments())


@dataclass(frozen=True, repr=False)
class Setup:
    """A model, and how DeepSpeed is to partition it.

    `model` is `"tiny-qwen2"`, `"tiny-llama"`, a hub id, a folder, a `config.json` or `PretrainedConfig` (random
    weights), or a function that returns an `nn.Module`; for `plan`, also `"llama-7b"`, `"qwen1.5-1.8b"`, `"qwen-72b"`
    or `"llama-3-70b"`. `deepspeed` is a config of your own, as a path or a dict.
    Left out, `stage`, `offload`, `tp` and `dtype` come from that config, else they are 3, `"none"`, 1 and `"fp32"`;
    `lr`, `micro_batch_size` and `max_grad_norm` do too, else they are 1e-3, 2 and 1.0.
    `seq_len` is the length of the built-in batch, and the limit on an example's. `add_tokens` are added to the
    tokenizer, and the embeddings grow to hold them before they are partitioned.

    >>> Setup("tiny-llama", stage=2, offload="optimizer", lora=Lora(r=4)).replace(stage=3)
    """

    model: Any
    _: KW_ONLY
    stage: Stage = None  # type: ignore[assignment]
    offload: Offload = None  # type: ignore[assignment]
    tp: Count = None  # type: ignore[assignment]
    lora: Lora | None = None
    dtype: Dtype = None  # type: ignore[assignment]
    deepspeed: Any = None
    seed: Index = 0
    lr: Amount | None = None
    micro_batch_size: Count | None = None
    max_grad_norm: Amount | None = None
    seq_len: Count | None = None
    add_tokens: Tokens | None = None
    _given: dict[str, Any] = field(init=False, compare=False)
    _config: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        keep = functools.partial(object.__setattr__, self)
        if isinstance(self.model, os.PathLike):
            keep("model", os.fspath(self.model))
        self._check_kinds()
        keep("_config", {} if self.deepspeed is None else read_config(self.deepspeed))
        if isinstance(self.deepspeed, dict):
            keep("deepspeed", own_copy(self.deepspeed))
        elif self.deepspeed is not None:
            keep("deepspeed", os.fspath(self.deepspeed))
        arguments = [f for f in dataclasses.fields(self) if f.init]
        for f in arguments:
            if f.name not in ("model", "lora", "deepspeed") and (value := getattr(self, f.name)) is not f.default:
                keep(f.name, validated(f.name, value, f.type))
        keep("_given", {f.name: value for f in arguments if (value := getattr(self, f.name)) is not f.default})
        for name, value in _switches_in(self._config).items():
            if name not in self._given:
                keep(name, value)
        self._check_offload()

    def __hash__(self) -> int:
        # A model that is no text may be unhashable, as a PretrainedConfig is; and so is a config's dict.
        model = self.model if isinstance(self.model, str) else None
        return hash((model, self.stage, self.offload, self.tp, self.lora, self.dtype, self.seed, self.lr))

    def _check_kinds(self) -> None:
        if hasattr(self.model, "named_parameters") and not isinstance(self.model, type):
            raise SetupError("Each rank builds its own model: pass a function that returns it, not the module.")
        if not (
            callable(self.model) or hasattr(self.model, "model_type") or (isinstance(self.model, str) and self.model)
        ):
            raise SetupError(f"model={self.model!r} is not valid. {MODELS}")
        if not isinstance(self.lora, Lora | None):
            raise SetupError(f"lora should be an nbkit.Lora or None, not a {type(self.lora).__name__}.")
        if not isinstance(self.deepspeed, str | os.PathLike | dict | None):
            raise SetupError(f"deepspeed={self.deepspeed!r} is not valid: it should be a path or a dict.")

    def _check_offload(self) -> None:
        origin = "" if "offload" in self._given else " (from the DeepSpeed config)"
        for what in ("parameters", "optimizer"):
            if self.offloads(what) and config_rules.ignores_offload(what, self.stage):
                valid = '"optimizer" or "none"' if self.stage else '"none"'
                raise SetupError(
                    f"offload={self.offload!r}{origin} needs {config_rules.stages_that_offload(what)}: at stage "
                    f"{self.stage} DeepSpeed does not offload the {what}. Raise the stage, or use offload={valid}."
                )

    def offloads(self, what: str) -> bool:
        """Whether the `"optimizer"` or the `"parameters"` are offloaded."""
        return self.offload in (what, "both")

    def replace(self, **changes: Any) -> "Setup":
        """Return a copy with some arguments changed, and its config file read again. None leaves an argument out."""
        names = [f.name for f in dataclasses.fields(self) if f.init]
        if unknown := changes.keys() - set(names):
            raise SetupError(f"A Setup has no {(name := unknown.pop())!r}. {suggest(name, names)}")
        arguments = self._given | changes
        return Setup(arguments.pop("model"), **{name: value for name, value in arguments.items() if value is not None})

    @property
    def source(self) -> Any:
        """`model`, with a built-in name, or a hub id that the cache holds, turned into its path."""
        if not isinstance(self.model, str):
            return self.model
        if self.model in TINY or self.model in SHAPES:
            return str(tiny(self.model) if self.model in TINY else shape(self.model))
        path, fetched = os.path.expanduser(self.model), cache_root() / "hub" / self.model
        return str(fetched) if not os.path.exists(path) and (fetched / "config.json").exists() else path

    @property
    def model_name(self) -> str:
        if isinstance(self.model, str):
            return Path(self.model).name or self.model
        return getattr(self.model, "__name__", None) or getattr(self.model, "model_type", None) or "model"

    @property
    def label(self) -> str:
        """The table's `setup` column, less the world size."""
        parts = [self.model_name, f"stage {self.stage}"]
        parts += [f"offload {self.offload}"] * (self.offload != "none") + [f"TP {self.tp}"] * (self.tp > 1)
        if lora := self.lora:
            extra = [*(lora.modules_to_save or ()), *["tokens"] * bool(lora.trainable_token_indices)]
            parts.append(" + ".join(["LoRA" if lora.r == Lora.r else f"LoRA r={lora.r}", *extra]))
        return ", ".join(parts + [self.dtype] * (self.dtype != "fp32"))

    def __repr__(self) -> str:
        first = repr(self.model) if isinstance(self.model, str) else self.model_name
        return _call("Setup", {k: v for k, v in self._given.items() if k != "model"}, first)


MODELS = (
    f"A model is {', '.join(map(repr, [*TINY, *SHAPES]))}, a hub id, a folder, a config.json, a PretrainedConfig, "
    "or a function that returns an nn.Module."
)


def offload_device(zero: dict, what: str) -> str:
    """Where a config's `zero_optimization` section sends the `"optimizer"` or the `"parameters"`."""
    section, flag = OFFLOAD_KEYS[what]
    settings = validated(f"zero_optimization.{section}", zero.get(section) or {}, dict)
    device = settings.get("device", "cpu" if zero.get(flag) else "none")
    return validated(f"zero_optimization.{section}.device", device, Literal["none", "cpu", "nvme"])


def _switches_in(config: dict) -> dict[str, Any]:
    def read(section: str, key: str, kind: Any, default: Any) -> Any:
        value = config.get(section, {}).get(key, "auto")
        return default if value == "auto" else validated(f"{section}.{key}", value, kind)

    bf16 = read("bf16", "enabled", bool, False) or read("bfloat16", "enabled", bool, False)
    fp16 = read("fp16", "enabled", bool, False)
    if bf16 and fp16:
        raise SetupError('The DeepSpeed config enables both fp16 and bf16. Set one of them to false or "auto".')
    optimizer, parameters = (
        offload_device(config.get("zero_optimization", {}), what) != "none" for what in OFFLOAD_KEYS
    )
    return {
        "stage": read("zero_optimization", "stage", Stage, 3),
        "offload": _OFFLOADS[optimizer, parameters],
        "tp": read("tensor_parallel", "autotp_size", Index, 1) or 1,
        "dtype": "bf16" if bf16 else "fp16" if fp16 else "fp32",
    }
