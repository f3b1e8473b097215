"""The dimensions of some large models, from their published configs. They come without weights."""

import json
from pathlib import Path

from ..config.cache import cached_folder

_KEYS = ["model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
_KEYS += ["num_attention_heads", "num_key_value_heads"]
SHAPES = {
    "llama-7b": ("llama", 32_000, 4096, 11_008, 32, 32, 32),
    "qwen1.5-1.8b": ("qwen2", 151_936, 2048, 5504, 24, 16, 16),
    "qwen-72b": ("qwen2", 152_064, 8192, 24_576, 80, 64, 64),  # its own code has other names, and fuses q, k and v
    "llama-3-70b": ("llama", 128_256, 8192, 28_672, 80, 64, 8),
}


def shape(name: str) -> Path:
    """A `config.json` for that model."""
    config = json.dumps(dict(zip(_KEYS, SHAPES[name], strict=True), tie_word_embeddings=False))
    folder = cached_folder(f"shapes/v1/{name}", lambda draft: (draft / "config.json").write_text(config))
    return folder / "config.json"
