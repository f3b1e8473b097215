"""Check a setup against its model, on a helper rank and without loading weights."""

import contextlib
import re
import warnings
from typing import Any

import deepspeed
import huggingface_hub
import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.utils import hub

from ..config.setup import MODELS, Lora, Setup
from ..engines.deepspeed import releases
from ..errors import SetupError, first_line, suggest
from .build import add_lora, has_weights, model_config
from .info import ModelInfo
from .tokenizer import load_tokenizer

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TP_STYLES = {"colwise", "rowwise", "colwise_gather_output", "colwise_rep", "embedding_rowwise"}


def _call_model_function(setup: Setup) -> torch.nn.Module:
    from accelerate import init_empty_weights

    try:
        with init_empty_weights():
            model = setup.model()
        getattr(model, "tie_weights", lambda: None)()  # empty weights come untied
    except Exception:  # it may need real tensors
        try:
            model = setup.model()
        except (AssertionError, RuntimeError) as error:
            if not re.search("CUDA|NVIDIA", str(error)):
                raise
            raise SetupError(
                f"{setup.model_name}() uses CUDA, but nbkit first calls it where no GPU can be seen, to check the "
                "setup. Build the model on the CPU, and DeepSpeed moves it; or use the rank's `device` in place of "
                f'"cuda". The error was: {first_line(error)}'
            ) from None
    if not isinstance(model, torch.nn.Module):
        raise SetupError(f"{setup.model_name}() returned a {type(model).__name__}, not an nn.Module.")
    return model


def _remedy(error: Exception) -> str:
    """Return the way out of an error from the hub. Its own message has that in a later line."""
    if "trust_remote_code" in str(error):
        return "nbkit runs no code from the hub. Pass a function that loads it with trust_remote_code=True."
    if re.search("gated|private repo", str(error)):
        return "If it is gated or private, get access on its page, then run `hf auth login` or set HF_TOKEN."
    return ""


def skeleton(setup: Setup) -> torch.nn.Module:
    """Return the model with no weights."""
    if callable(setup.model):
        return _call_model_function(setup)
    try:
        config = model_config(setup.source)
    except Exception as error:
        lines = [f"The model {setup.model!r} cannot be loaded: {first_line(error)}", _remedy(error)]
        if not re.search("gated|trust_remote_code", str(error)):  # these two show that the name is right
            lines.append(MODELS)
        raise SetupError("\n".join(filter(None, lines))) from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise SetupError(
            f"{setup.model_name} is a {config.model_type}, not a causal LM. Pass a function that builds it."
        )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def _leaf_names(model: torch.nn.Module) -> list[str]:
    """The modules that own parameters, by the shortest names that PEFT matches them with."""
    paths = [name.rpartition(".")[0] for name, _ in model.named_parameters(remove_duplicate=False)]
    return list(
        dict.fromkeys(path if path.rpartition(".")[2].isdigit() else path.rpartition(".")[2] for path in paths if path)
    )


def with_lora(model: torch.nn.Module, lora: Lora) -> torch.nn.Module:
    # PEFT ignores a name that matches nothing, as long as another one matches.
    paths, choices = [name for name, _ in model.named_modules(remove_duplicate=False)], _leaf_names(model)
    for argument in ("target_modules", "modules_to_save", "trainable_token_indices"):
        names = getattr(lora, argument)
        for name in names if isinstance(names, tuple | dict) else ():
            if isinstance(name, str) and not any(name and f".{path}".endswith(f".{name}") for path in paths):
                raise SetupError(f"{argument} has {name!r}, but the model has no such module. {suggest(name, choices)}")
    if indices := lora.trainable_token_indices:
        ids = [i for part in indices.values() for i in part] if isinstance(indices, dict) else indices
        rows = max((m.num_embeddings for m in model.modules() if isinstance(m, torch.nn.Embedding)), default=0)
        if max(ids, default=0) >= rows:
            raise SetupError(f"trainable_token_indices has {max(ids)}, but the embedding has {rows} rows.")
    try:
        with next(model.parameters()).device:  # "meta", or a large model's adapters take gigabytes
            adapted = add_lora(model, lora, autocast=False)
    except (ValueError, TypeError, re.error) as error:
        raise SetupError(f"PEFT refuses {lora}: {first_line(error)} {suggest('', choices)}") from None
    if not any("lora_" in name for name, _ in adapted.named_parameters()):
        raise SetupError(f"{lora} adds no adapter. Name target_modules that modules_to_save does not.")
    return adapted


def tp_plan(model: torch.nn.Module) -> list[Any]:
    """Return DeepSpeed's layer specs for the model's own TP plan; none if the plan splits more than linear layers."""
    if releases.tp_refusal(deepspeed.__version__):
        return []
    from deepspeed.module_inject.tp_plan_converter import TPPlanConverter
    from deepspeed.runtime.tensor_parallel.config import _get_hf_tp_plan

    plan = _get_hf_tp_plan(model) or {}
    if "rowwise" not in plan.values() or not set(plan.values()) <= {*_TP_STYLES, "replicated_with_grad_allreduce"}:
        return []
    return TPPlanConverter.convert(plan) or []


def _block(path: str) -> str:
    """Return `layers.*.mlp` for `layers.3.mlp.up_proj`. A block's column and row splits only work together."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", path.rpartition(".")[0] or path)


def analyze(setup: Setup) -> ModelInfo:
    """Return the model's sizes, and what LoRA and TP can do with it. Raises SetupError if the setup does not fit."""
    warnings.simplefilter("ignore")  # the ranks will give them
    releases.check_tp(deepspeed.__version__, setup.tp)
    model = skeleton(setup)
    before = dict(model.named_modules(remove_duplicate=False))
    names = _leaf_names(model)
    tied = len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
    plan = tp_plan(model)
    whole = with_lora(model, setup.lora) if setup.lora else model
    wrapped = [p for p, m in model.named_modules(remove_duplicate=False) if p in before and m is not before[p]]
    adapted = {_block(path) for path in wrapped}
    specs, unsplit = {}, {}
    for path in before:
        for spec in plan:
            if spec.matches(f"{path}.weight") and (spec.partition_type.value != "skip" or spec.grad_allreduce):
                if _block(path) in adapted or any(path.startswith(f"{outer}.") for outer in wrapped):
                    unsplit[_block(path)] = True
                elif not (tied and spec.gather_output):
                    specs[spec.patterns[0]] = {
                        "patterns": spec.patterns,
                        "partition_type": spec.partition_type.value,
                        **{flag: True for flag in ("gather_output", "grad_allreduce") if getattr(spec, flag)},
                    }
    refusal = ""
    if too_old := releases.tp_refusal(deepspeed.__version__):
        refusal = too_old
    elif not plan:
        refusal = (
            "this model has no tensor-parallel plan that this DeepSpeed can follow (Llama and Qwen2 have), and a "
            'guessed split can be wrong without an error. Use tp=1, or a config with a "partition_config".'
        )
    elif not any(spec["partition_type"] == "row" for spec in specs.values()):
        refusal = (
            "AutoTP deletes the adapters of a module that it splits, and every block here has some. "
            "Use tp=1, or keep LoRA to the attention or to the MLP."
        )
    sizes = [parameter.numel() for parameter in whole.parameters()]
    trainable = sum(parameter.numel() for parameter in whole.parameters() if parameter.requires_grad)
    if not trainable:
        raise SetupError(f"{setup.model_name} has no trainable parameter, so there is nothing to optimize.")
    config = getattr(model, "config", None)
    config = getattr(config, "get_text_config", lambda: config)()
    heads = {"attention": "num_attention_heads", "key-value": "num_key_value_heads"}
    return ModelInfo(
        numel=sum(sizes),
        trainable=trainable,
        largest=max(sizes),
        hidden_size=getattr(config, "hidden_size", None) or max(2, int(max(sizes) ** 0.5)),
        heads={kind: count for kind, key in heads.items() if (count := getattr(config, key, None))},
        tied=tied,
        savable=tuple(n for n in names if not isinstance(_owner(before, n), _LINEAR) or _is_top(before, n)),
        tp_specs=tuple(specs.values()),
        tp_whole=tuple(unsplit),
        tp_refusal=refusal,
    )


_LINEAR = (torch.nn.Linear, Conv1D)


def _owner(modules: dict[str, torch.nn.Module], name: str) -> torch.nn.Module:
    return next(module for path, module in modules.items() if f".{path}".endswith(f".{name}"))


def _is_top(modules: dict[str, torch.nn.Module], name: str) -> bool:
    """Whether it stands outside the repeated layers, whose linear maps are LoRA's targets."""
    return not any(re.search(r"\.\d+\.", path) for path in modules if f".{path}".endswith(f".{name}"))


def weight_files(source: str) -> list[str]:
    """Where the weights are on this machine, after a download if need be."""
    try:
        hub.cached_file(source, "generation_config.json", _raise_exceptions_for_missing_entries=False)
        for name in _WEIGHTS:
            if found := hub.cached_file(source, name, _raise_exceptions_for_missing_entries=False):
                return hub.get_checkpoint_shard_files(source, found)[0] if name.endswith(".json") else [found]
    except OSError as error:
        raise SetupError(f"The weights of {source!r} cannot be fetched: {first_line(error)} {_remedy(error)}") from None
    raise SetupError(f"{source!r} has no {' or '.join(_WEIGHTS[::2])}. For random weights, pass its config.json.")


def fetch_weights(setup: Setup) -> None:
    """Download them once, before running ranks are given up for them."""
    if has_weights(setup.source):
        huggingface_hub.utils.enable_progress_bars()
        weight_files(setup.source)
        with contextlib.suppress(SetupError):  # token ids can be trained on without it
            load_tokenizer(setup, download=True)
