"""Build a `Setup`'s DeepSpeed engine on this rank."""

import contextlib
import copy
import logging
from collections.abc import Iterator

import deepspeed
import transformers

from ...config.setup import Setup
from ...models.build import make_model, random_batch, seed_from
from ...models.tokenizer import load_tokenizer
from ...runtime.rank.namespace import NAMESPACE
from . import workarounds


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide DeepSpeed's warnings inside the block."""
    level = deepspeed.utils.logger.level
    deepspeed.utils.logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        deepspeed.utils.logger.setLevel(level)


def build(setup: Setup, config: dict, repair: bool = True) -> list[str]:
    """Leave `model`, `engine` and `batch` in the rank's namespace. Returns the adjustments made in code."""
    config = copy.deepcopy(config)
    own_seed = seed_from(setup.seed, NAMESPACE["rank"] // setup.tp)  # the ranks of a TP group share batch and dropout
    adjustments: list[str] = []
    with quiet(), workarounds.while_building(setup, adjustments):
        model = NAMESPACE["model"] = make_model(setup, config)
        NAMESPACE["tokenizer"] = load_tokenizer(setup)
        NAMESPACE["batch"] = random_batch(model, config["train_micro_batch_size_per_gpu"], own_seed, setup.seq_len)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        engine, *_ = deepspeed.initialize(model=model, model_parameters=trainable, config=config)
    if repair:
        workarounds.repair(engine, setup, adjustments)
    engine.built_by_nbkit = True
    engine.train()
    transformers.set_seed(own_seed)
    return adjustments
