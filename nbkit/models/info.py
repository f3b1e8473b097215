"""Hold what the kernel knows of a model without loading it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelInfo:
    numel: int
    trainable: int
    largest: int  # elements of the largest parameter
    hidden_size: int
    heads: dict[str, int]  # by kind: "attention", "key-value"
    tied: bool
    savable: tuple[str, ...]  # choices for `modules_to_save`
    tp_specs: tuple[dict, ...]  # AutoTP's layer specs for the modules that it can split
    tp_whole: tuple[str, ...]  # blocks that it would split, but for their adapters
    tp_refusal: str  # why there is nothing to split
