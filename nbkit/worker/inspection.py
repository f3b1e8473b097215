"""Answer the kernel's questions about what lives in this rank's namespace."""

import contextlib
import functools
from typing import Any

import torch

from ..errors import SetupError, suggest
from ..processes.pickling import NAMESPACE
from . import partitions


def _readable_names() -> list[str]:
    return [name for name, thing in list(NAMESPACE.items()) if partitions.is_readable(thing)]


def _find(name: str) -> Any:
    first, *attributes = name.split(".")
    try:
        return functools.reduce(getattr, attributes, NAMESPACE[first])
    except (KeyError, AttributeError):
        names = _readable_names()
        advice = suggest(name, names) if names else "Launch with a setup, or build an engine or a module in %%ranks."
        raise SetupError(f"The ranks have no {name!r}. {advice}") from None


def table(name: str) -> tuple[list[dict], bool]:
    """Its rows, and whether it is what nbkit built from the setup."""
    thing = _find(name)
    return partitions.rows(thing), getattr(partitions.unwrap(thing)[1], "built_by_nbkit", False)


def every_table() -> dict[str, tuple[list[dict], bool]]:
    tables = {}
    for name in _readable_names():
        with contextlib.suppress(SetupError):
            tables[name] = table(name)
    return tables


def piece(parameter: str, what: str, of: str) -> tuple[dict, torch.Tensor | None]:
    """A parameter's row, and the elements in that row's range; None if another rank sends the same ones."""
    entries = {name: entry for entry in partitions.walk(*partitions.unwrap(_find(of))) for name in entry[0]}
    if parameter not in entries:
        raise SetupError(f"{of} has no parameter {parameter!r}. {suggest(parameter, entries, limit=5)}")
    _, weight, share = entries[parameter]
    row = partitions.row(*entries[parameter])
    if any(partitions.tp_layout(weight).get(key) for key in ("sub_param_shape", "sub_param_sizes")):
        raise SetupError(f"{parameter} is several matrices fused, which TP interleaves; gather cannot undo that.")
    if what == "weight":
        # A gathered copy is what the forward pass uses, so it wins over the shard.
        whole = row["status"] in (None, "AVAILABLE")
        values = weight.detach().reshape(-1)[share.start :] if whole else weight.ds_tensor
    else:
        held = share.states | ({} if share.master is None else {"fp32": share.master})
        if what not in held:
            raise SetupError(
                f"{parameter} has no {what!r} now: a frozen parameter has only its weight, and optimizer state "
                f"appears at the first step. {suggest(what, ['weight', *held])}"
            )
        values = held[what]
    if values.numel() < share.numel or values.is_meta:
        raise SetupError(f"The {what} of {parameter} is not in memory, but on NVMe or the meta device.")
    twin = (not row["sharded"] and row["dp_rank"] > 0) or (row["tp_dim"] is None and row["tp_rank"] > 0)
    return row, None if twin else values[: share.numel]


def gpu_memory() -> dict[str, Any] | None:
    if not torch.cuda.is_initialized():
        return None
    free, total = torch.cuda.mem_get_info()
    allocated, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    return {"name": torch.cuda.get_device_name(), "total": total, "free": free, "allocated": allocated, "peak": peak}
