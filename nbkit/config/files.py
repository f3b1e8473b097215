"""Read a user's DeepSpeed config, and refuse what DeepSpeed would misread without a word."""

import difflib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hjson

from ..errors import SetupError

SIZE_LIMIT = 1_000_000
# The top-level keys that DeepSpeed 0.20 looks at. It ignores every other one.
SECTIONS = {"zero_optimization", "fp16", "bf16", "bfloat16", "optimizer", "scheduler", "tensor_parallel"}
TOP_LEVEL = SECTIONS | set(
    """activation_checkpointing aio amp autotuning checkpoint comet comms_logger communication_data_type compile
    compression_training csv_monitor curriculum_learning data_efficiency data_parallel_size data_types
    dataloader_drop_last datastates_ckpt deterministic_mode disable_allgather disable_python_gc dump_state eigenvalue
    elasticity expert_parallel flops_profiler gradient_accumulation_steps gradient_allreduce_op gradient_clipping
    gradient_predivide_factor graph_harvesting hybrid_engine log_level managed_gradient_accumulation memory_breakdown
    nebula pipeline prescale_gradients progressive_layer_drop quantization quantize_training
    seq_parallel_communication_data_type sequence_parallel_size sparse_attention sparse_gradients steps_per_print
    tensorboard timers torch_autocast train_batch_size train_micro_batch_size_per_gpu
    use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb weight_quantization
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""".split()  # noqa: SIM905
)
_ZERO_KEY = re.compile(
    r"stage(3_.*)?|offload_.*|cpu_offload.*|(reduce|allgather)_.*|overlap_comm|contiguous_gradients"
    r"|sub_group_size|round_robin_gradients|zero_(hpz|quantized)_.*"
)


def leaves(config: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value with its dotted key."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def ignored_keys(config: Mapping) -> list[str]:
    return [key for key in config if key not in TOP_LEVEL and not key.startswith("_")]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {twice[0]!r} appears twice")
    return dict(pairs)


def _parse(source: str | os.PathLike | Mapping) -> Any:
    if isinstance(source, Mapping):
        return json.loads(json.dumps(dict(source), default=os.fspath))  # a copy that shares nothing
    with open(Path(source).expanduser(), "rb") as file:
        raw = file.read(SIZE_LIMIT + 1)
    if len(raw) > SIZE_LIMIT:
        raise ValueError(f"it is over {SIZE_LIMIT:,} bytes, far more than any config")
    text = raw.decode(json.detect_encoding(raw))
    if re.search(r"^(compute_environment|deepspeed_config):", text, re.MULTILINE):
        raise ValueError("it is accelerate's YAML; pass DeepSpeed's own JSON, or set stage= and offload= instead")
    if placeholder := re.search(r"\$\{\w+\}", text):
        raise ValueError(f"it is a template; replace {placeholder[0]} and its like with values")
    return hjson.loads(text, object_pairs_hook=_without_duplicates)  # as DeepSpeed does: comments, trailing commas


def read_config(source: str | os.PathLike | Mapping) -> dict:
    name = "The DeepSpeed config" + ("" if isinstance(source, Mapping) else f" {os.fspath(source)[:200]}")
    try:
        config = _parse(source)
    except (OSError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise SetupError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(config, dict) or not (config or isinstance(source, Mapping)):
        raise SetupError(f'{name} holds no JSON object, such as {{"zero_optimization": {{"stage": 3}}}}.')
    for key in ignored_keys(config):
        if _ZERO_KEY.fullmatch(key):
            raise SetupError(f'{name} has "{key}" at the top, where it is ignored. Move it into "zero_optimization".')
        if close := difflib.get_close_matches(key.lower(), TOP_LEVEL, 1, 0.85):
            raise SetupError(f'{name} has the key "{key}", which DeepSpeed ignores. Write "{close[0]}".')
    for key in SECTIONS & config.keys():
        if not isinstance(config[key], dict):
            raise SetupError(f'{name} has "{key}": {config[key]!r}, where an object {{...}} belongs.')
    for key, value in leaves({key: config[key] for key in config if key in TOP_LEVEL}):
        # Hjson takes anything without quotes as text, to the end of the line; and DeepSpeed takes "False," as true.
        if isinstance(value, str) and (value.lower().startswith(("true", "false")) or value.endswith(",")):
            raise SetupError(f"{name} has the text {value!r} at {key}. Write true, false, null, a number or quotes.")
    return config
