"""Build a model whose parameters ZeRO-3 partitions as they are made."""

import contextlib
from collections.abc import Iterator
from typing import Any

import deepspeed
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config


@contextlib.contextmanager
def for_transformers(config: dict) -> Iterator[None]:
    """Make transformers use `zero.Init` at stage 3, inside the block only: the user's later models stay whole."""
    # transformers refuses to load under a config with AutoTP, which splits the model later anyway.
    keep = HfDeepSpeedConfig({key: value for key, value in config.items() if key != "tensor_parallel"})
    try:
        yield
    finally:
        del keep
        unset_hf_deepspeed_config()


def gathered(parameters: list) -> Any:
    """Return a context in which these parameters are whole. What rank 0 writes to them is kept."""
    return deepspeed.zero.GatheredParameters(parameters, modifier_rank=0)
