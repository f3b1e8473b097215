"""Prepare the warm parent, and then each rank."""

import ctypes
import functools
import importlib
import logging
import sys
from typing import Any

from ..processes.pickling import NAMESPACE

_PRELOAD = (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "transformers.integrations.deepspeed",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "peft",
    "nbkit.worker.build",
    "nbkit.worker.inspection",
    "nbkit.worker.survey",
    "nbkit.worker.train",
)


def _cuda_initialised() -> bool:
    """Ask the driver, because torch does not know of every library that calls it."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
    except OSError:
        return False


def preload() -> bool:
    """Import what ranks need. Returns whether this process can still be forked."""
    import deepspeed
    import transformers

    # Without this, joining a group on the CPU probes every op and compiles one for about a minute.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.utils.logger.setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for module in _PRELOAD:
        importlib.import_module(module)
    _record_engines(deepspeed.DeepSpeedEngine)
    return not _cuda_initialised()


def _record_engines(engine_class: Any) -> None:
    construct = engine_class.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        NAMESPACE["engine"] = self  # first, so that a half-built engine can be looked at
        construct(self, *args, **kwargs)

    engine_class.__init__ = __init__


def connect() -> dict[str, str]:
    """Give DeepSpeed the process group. Returns the versions that this rank really imported."""
    import deepspeed
    import torch.distributed as dist

    deepspeed.init_distributed(dist.get_backend())
    NAMESPACE["deepspeed"] = deepspeed
    return {name: str(sys.modules[name].__version__) for name in ("torch", "deepspeed", "transformers", "peft")}
