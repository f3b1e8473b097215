"""Build a `Setup`'s model and engine on this rank."""

import contextlib
import copy
import inspect
import logging
import os
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from ..config.setup import Lora, Setup
from ..engines.deepspeed import workarounds
from ..runtime.pickling import NAMESPACE

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SEQUENCE_LENGTH = 16


def has_weights(source: Any) -> bool:
    return isinstance(source, str) and not os.path.isfile(source)


def model_config(source: Any) -> Any:
    return AutoConfig.from_pretrained(source, trust_remote_code=False) if isinstance(source, str) else source


def add_lora(model: torch.nn.Module, lora: Lora, autocast: bool) -> torch.nn.Module:
    import peft

    task = "CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None
    options = {"autocast_adapter_dtype": autocast}
    if not options.keys() <= inspect.signature(peft.get_peft_model).parameters.keys():  # a pinned release
        options = {}
    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, **lora.arguments()), **options)


def without_peft(model: Any) -> Any:
    """Return the model that a PeftModel wraps, or any other model as it is."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def _seed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _initialise(model: Any, seed: int) -> None:
    """Draw each module's weights from a seed of its own: `zero.Init` changes the order of the draws."""
    for name, module in reversed(list(model.named_modules())):  # children first, as transformers does
        near = [p for part in (module, *module.children()) for p in part.parameters(recurse=False)]
        for marked in near:
            marked.__dict__.pop("_is_hf_initialized", None)
        with torch.no_grad(), deepspeed.zero.GatheredParameters(near, modifier_rank=0):
            torch.manual_seed(_seed(seed, name))
            model._init_weights(module)


@contextlib.contextmanager
def _zero_init(config: dict) -> Iterator[None]:
    """Make transformers build under `zero.Init` at stage 3; but not the models that the user builds later."""
    # It refuses to load under a config with AutoTP, which splits the model later anyway.
    keep = HfDeepSpeedConfig({key: value for key, value in config.items() if key != "tensor_parallel"})
    try:
        yield
    finally:
        del keep
        unset_hf_deepspeed_config()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    level = deepspeed.utils.logger.level
    deepspeed.utils.logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        deepspeed.utils.logger.setLevel(level)


def make_model(setup: Setup, config: dict) -> torch.nn.Module:
    source, dtype = setup.source, DTYPES[setup.dtype]
    torch.manual_seed(setup.seed)
    # A function's module is built whole: plain initialisers fail, or do nothing, on partitioned weights.
    model = source().to(dtype) if callable(source) else None
    with _zero_init(config):
        if has_weights(source):
            model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, local_files_only=True)
        elif model is None:
            model = AutoModelForCausalLM.from_config(model_config(source), dtype=dtype)
            _initialise(model if setup.stage == 3 else model.to(NAMESPACE["device"]), setup.seed)
        if setup.lora:
            torch.manual_seed(setup.seed)
            model = add_lora(model, setup.lora, autocast=setup.dtype == "fp32")
    return model


def _batch(model: Any, rows: int, seed: int) -> dict[str, torch.Tensor] | None:
    """Random tokens for a language model; nothing can be guessed for any other."""
    base = without_peft(model)
    arguments = inspect.signature(base.forward).parameters
    embeddings = [module for module in base.modules() if isinstance(module, torch.nn.Embedding)]
    if "input_ids" not in arguments or not embeddings:
        return None
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(embeddings[0].num_embeddings, (rows, SEQUENCE_LENGTH), generator=generator)
    ids = ids.to(NAMESPACE["device"])
    return {"input_ids": ids, **({"labels": ids.clone()} if "labels" in arguments else {})}


def build(setup: Setup, config: dict, repair: bool = True) -> list[str]:
    """Leave `model`, `engine` and `batch` in the rank's namespace. Returns the adjustments made in code."""
    config = copy.deepcopy(config)
    own_seed = _seed(setup.seed, NAMESPACE["rank"] // setup.tp)  # the ranks of a TP group share batch and dropout
    adjustments: list[str] = []
    with quiet(), workarounds.while_building(setup, adjustments):
        model = NAMESPACE["model"] = make_model(setup, config)
        NAMESPACE["batch"] = _batch(model, config["train_micro_batch_size_per_gpu"], own_seed)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        engine, *_ = deepspeed.initialize(model=model, model_parameters=trainable, config=config)
    if repair:
        workarounds.repair(engine, setup, adjustments)
    engine.built_by_nbkit = True
    engine.train()
    transformers.set_seed(own_seed)
    return adjustments
