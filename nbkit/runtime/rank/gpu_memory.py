"""Read this rank's GPU memory."""

import functools
from typing import Any

import torch

_earlier_peak = 0  # the highest peak before a reset


def remember_peak() -> None:
    """Keep the peak since launch across resets of torch's counter, which DeepSpeed makes when it logs memory."""
    reset = torch.cuda.reset_peak_memory_stats

    @functools.wraps(reset)
    def reset_peak_memory_stats(*args: Any, **kwargs: Any) -> None:
        global _earlier_peak
        _earlier_peak = peak()
        reset(*args, **kwargs)

    torch.cuda.reset_peak_memory_stats = torch.cuda.memory.reset_peak_memory_stats = reset_peak_memory_stats


def peak() -> int:
    """Return the most bytes that were allocated at one time since launch."""
    return max(_earlier_peak, torch.cuda.max_memory_allocated())


def read() -> dict[str, Any] | None:
    """Return the GPU's name and its bytes: total, free, allocated and peak. Returns None if CUDA is not in use."""
    if not torch.cuda.is_initialized():
        return None
    free, total = torch.cuda.mem_get_info()
    allocated = torch.cuda.memory_allocated()
    return {"name": torch.cuda.get_device_name(), "total": total, "free": free, "allocated": allocated, "peak": peak()}
