"""Answer the kernel's questions about what lives in this rank's namespace."""

import contextlib
import dataclasses
import functools
from typing import Any

from ..engines import Shard
from ..engines.deepspeed import trace
from ..engines.deepspeed.shards import module_of
from ..errors import SetupError, suggest
from ..runtime.rank.namespace import NAMESPACE
from . import rows
from .columns import Piece, RankTable

_WHEN = {
    "grad": "a parameter that the loss uses has one from the last `backward` of an accumulation until `step`. "
    "A Trainer does both at once: call `keep_gradients()` before it runs, and gather 'last_grad'",
    "last_grad": "it is kept at each step after `keep_gradients()`, for the parameters that the loss uses",
}


def _readable_names() -> list[str]:
    return [name for name, thing in list(NAMESPACE.items()) if rows.is_readable(thing)]


def _find(name: str) -> object:
    first, *attributes = name.split(".")
    try:
        return functools.reduce(getattr, attributes, NAMESPACE[first])
    except (KeyError, AttributeError):
        names = _readable_names()
        advice = suggest(name, names) if names else "Launch with a setup, or build an engine or a module in %%ranks."
        raise SetupError(f"The ranks have no {name!r}. {advice}") from None


def _shards(name: str) -> list[Shard]:
    engine, obj = rows.unwrap(_find(name))
    return list(engine.shards(obj))


def _module(name: str) -> Any:
    _, obj = rows.unwrap(_find(name))
    return module_of(obj)


def table(name: str) -> RankTable:
    """Return this rank's rows of the object with this name."""
    engine, obj = rows.unwrap(_find(name))
    shards = list(engine.shards(obj))
    own = bool(shards) and all(shard.extra.get("built_by_nbkit") for shard in shards)
    return RankTable(rows.live_rows(obj, shards), own)


def every_table() -> dict[str, RankTable]:
    """Return each readable object's table, and the `events` of a trace under way. The kernel keeps this last answer."""
    tables = {}
    for name in _readable_names():
        with contextlib.suppress(SetupError):
            tables[name] = dataclasses.replace(table(name), events=events(name))
    return tables


def has_stage_3(name: str) -> bool:
    """Return whether stage 3 manages any parameter of the object with this name."""
    return any("status" in shard.extra for shard in _shards(name))


def start_trace(name: str) -> None:
    """Start a trace. The object need not exist yet, since the traced code may build it."""
    exists = name.partition(".")[0] in NAMESPACE
    trace.start(_module(name) if exists else None)


def events(name: str) -> list[tuple]:
    """Return what the trace under way has recorded of the object with this name."""
    return trace.events(_module(name))


def piece(parameter: str, what: str, of: str) -> Piece | None:
    """Return this rank's piece of a tensor, or None if it lacks the parameter, as another pipeline stage does."""
    for shard in _shards(of):
        if parameter not in shard.names:
            continue
        if what not in shard.tensors:
            why = _WHEN.get(what, "optimizer state appears at the first step") if shard.trainable else "it is frozen"
            raise SetupError(f"{parameter} has no {what!r} now: {why}. {suggest(what, shard.tensors)}")
        return rows.to_piece(shard, what)
    return None


def every_piece(what: str) -> dict[str, Piece]:
    """Return this rank's piece of `what` for each of the engine's parameters that has one."""
    return {shard.names[0]: rows.to_piece(shard, what) for shard in _shards("engine") if what in shard.tensors}
