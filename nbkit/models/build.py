"""Build a `Setup`'s model, and its built-in batch, on this rank."""

import inspect
import os
import sys
import zlib
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ..config.setup import Lora, Setup
from ..engines.deepspeed import zero_init
from ..runtime.rank.namespace import NAMESPACE

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SEQUENCE_LENGTH = 16


def has_weights(source: Any) -> bool:
    return isinstance(source, str) and not os.path.isfile(source)


def model_config(source: Any) -> Any:
    return AutoConfig.from_pretrained(source, trust_remote_code=False) if isinstance(source, str) else source


def add_lora(model: torch.nn.Module, lora: Lora, autocast: bool) -> torch.nn.Module:
    import peft

    task = "CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None
    options = {}
    if "autocast_adapter_dtype" in inspect.signature(peft.get_peft_model).parameters:  # an old pin lacks it
        options["autocast_adapter_dtype"] = autocast
    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, **lora.arguments()), **options)


def without_peft(model: Any) -> Any:
    """Return the model that a PeftModel wraps, or any other model as it is."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def seed_from(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _initialise(model: Any, seed: int) -> None:
    """Draw each module's weights from a seed of its own: `zero.Init` changes the order of the draws."""
    for name, module in reversed(list(model.named_modules())):  # children first, as transformers does
        near = [p for part in (module, *module.children()) for p in part.parameters(recurse=False)]
        for marked in near:
            marked.__dict__.pop("_is_hf_initialized", None)
        with torch.no_grad(), zero_init.gathered(near):
            torch.manual_seed(seed_from(seed, name))
            model._init_weights(module)


def make_model(setup: Setup, config: dict) -> torch.nn.Module:
    """Build the model with its adapters. At stage 3, transformers partitions it on the way, as `config` says."""
    source, dtype = setup.source, DTYPES[setup.dtype]
    torch.manual_seed(setup.seed)
    # A function's module is built whole: plain initialisers fail, or do nothing, on partitioned weights.
    model = source().to(dtype) if callable(source) else None
    with zero_init.for_transformers(config):
        if has_weights(source):
            model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, local_files_only=True)
        elif model is None:
            model = AutoModelForCausalLM.from_config(model_config(source), dtype=dtype)
            _initialise(model if setup.stage == 3 else model.to(NAMESPACE["device"]), setup.seed)
        if setup.lora:
            torch.manual_seed(setup.seed)
            model = add_lora(model, setup.lora, autocast=setup.dtype == "fp32")
    return model


def random_batch(model: Any, rows: int, seed: int, seq_len: int | None = None) -> dict[str, torch.Tensor] | None:
    """Return random tokens for a language model, and None for any other."""
    base = without_peft(model)
    arguments = inspect.signature(base.forward).parameters
    embeddings = [module for module in base.modules() if isinstance(module, torch.nn.Embedding)]
    if "input_ids" not in arguments or not embeddings:
        return None
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(embeddings[0].num_embeddings, (rows, seq_len or SEQUENCE_LENGTH), generator=generator)
    ids = ids.to(NAMESPACE["device"])
    return {"input_ids": ids, **({"labels": ids.clone()} if "labels" in arguments else {})}
