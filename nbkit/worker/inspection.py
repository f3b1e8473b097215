"""Answer the kernel's questions about what lives in this rank's namespace."""

import contextlib
import functools
from typing import Any

import torch

from ..errors import SetupError, suggest
from ..processes.pickling import NAMESPACE
from . import gradients, partitions, trace
from .shares import Share

_WHEN = {
    "grad": "a parameter that the loss uses has one from the last `backward` of an accumulation until `step`. "
    "A Trainer does both at once: call `keep_gradients()` before it runs, and gather 'last_grad'",
    "last_grad": "it is kept at each step after `keep_gradients()`, for the parameters that the loss uses",
}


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


def table(name: str) -> dict[str, Any]:
    """Its `rows`, whether it is nbkit's `own`, built from the setup, and the `events` of a trace under way."""
    module, engine = partitions.unwrap(_find(name))
    own = getattr(engine, "built_by_nbkit", False)
    return {"rows": partitions.rows(module, engine), "own": own, "events": trace.events(module)}


def every_table() -> dict[str, dict[str, Any]]:
    tables = {}
    for name in _readable_names():
        with contextlib.suppress(SetupError):
            tables[name] = table(name)
    return tables


def start_trace(name: str) -> None:
    trace.start(partitions.unwrap(_find(name))[0] if name.partition(".")[0] in NAMESPACE else None)


def _held(engine: Any, weight: Any, share: Share, what: str) -> torch.Tensor | None:
    if what == "weight":
        # A gathered copy is what the forward pass uses, so it wins over the shard.
        whole = not hasattr(weight, "ds_status") or weight.ds_status.name == "AVAILABLE"
        return weight.detach().reshape(-1)[share.start :] if whole else weight.ds_tensor
    if what == "grad":
        return gradients.current(engine, share)
    if what == "last_grad":
        return gradients.last(engine, weight)
    return share.master if what == "fp32" else share.states.get(what)


def _piece(entry: tuple, values: torch.Tensor, what: str) -> tuple[dict, torch.Tensor | None]:
    """A parameter's row, and the elements in that row's range; None if another rank sends the same ones."""
    (name, *_), weight, share = entry
    if any(partitions.tp_layout(weight).get(key) for key in ("sub_param_shape", "sub_param_sizes")):
        raise SetupError(f"{name} is several matrices fused, which TP interleaves; gather cannot undo that.")
    if values.numel() < share.numel or values.is_meta:
        raise SetupError(f"The {what} of {name} is not in memory, but on NVMe or the meta device.")
    row = partitions.row(*entry)
    twin = (not row["sharded"] and row["dp_rank"] > 0) or (row["tp_dim"] is None and row["tp_rank"] > 0)
    return row, None if twin else values[: share.numel]


def piece(parameter: str, what: str, of: str) -> tuple[dict, torch.Tensor | None]:
    module, engine = partitions.unwrap(_find(of))
    entries = {name: entry for entry in partitions.walk(module, engine) for name in entry[0]}
    if parameter not in entries:
        raise SetupError(f"{of} has no parameter {parameter!r}. {suggest(parameter, entries, limit=5)}")
    _, weight, share = entries[parameter]
    if (values := _held(engine, weight, share, what)) is None:
        kinds = ["weight", "grad", "last_grad", "fp32", *share.states]
        there = [kind for kind in kinds if _held(engine, weight, share, kind) is not None]
        why = _WHEN.get(what, "optimizer state appears at the first step") if weight.requires_grad else "it is frozen"
        raise SetupError(f"{parameter} has no {what!r} now: {why}. {suggest(what, there)}")
    return _piece(entries[parameter], values, what)


def every_piece(what: str) -> dict[str, tuple[dict, torch.Tensor | None]]:
    module, engine = partitions.unwrap(_find("engine"))
    found = ((entry, _held(engine, *entry[1:], what)) for entry in partitions.walk(module, engine))
    return {entry[0][0]: _piece(entry, values, what) for entry, values in found if values is not None}
