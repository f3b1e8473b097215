"""Draw which parameters are whole when, and how many bytes that makes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..errors import byte_unit, format_bytes
from .figure import Picture, plain, require, unwrapped
from .style import RANK_COLOURS

MAX_LABELS = 45
_STATES = {  # after each event: name, colour, hatch
    "fetch": ("fetching: the module waits", RANK_COLOURS[5], ""),
    "prefetch": ("prefetched, not yet waited for", RANK_COLOURS[1], "////"),
    "wait": ("whole", RANK_COLOURS[0], ""),
}


def _spans(events: pd.DataFrame, end: float) -> Iterator[tuple[str, str, float, float]]:
    """Yield (parameter, state, start, stop) for each stretch of time in which a parameter takes memory."""
    for name, rows in events.groupby("parameter", sort=False):
        for event, start, stop in zip(rows.event, rows.time, [*rows.time[1:], end], strict=True):
            if event != "release":
                yield str(name), "wait" if event == "held" else event, start, stop


def _gathered_bytes(events: pd.DataFrame) -> pd.Series:
    """Return the bytes of all gathered parameters after each event."""
    after = events.bytes.where(events.event != "release", 0)
    # In a part of a trace, a parameter may be whole before its first row.
    already_whole = ~events.parameter.duplicated() & events.event.isin(["wait", "release"])
    at_start = events.bytes.where(already_whole, 0)
    before = after.groupby(events.parameter).shift().fillna(at_start)
    return at_start.sum() + (after - before).cumsum()


def trace(events: pd.DataFrame) -> Figure:
    """Draw when each parameter is whole on the lowest rank in `events`, and the bytes that this rank has gathered.

    >>> nbkit.plot.trace(ranks.trace())
    """
    require(events, ["global_rank", "time", "phase", "parameter", "event", "bytes"], "ranks.trace()")
    failed, rank = "error" in events.attrs, events.global_rank.min()
    events = events[events.global_rank == rank].assign(time=lambda rows: (rows.time - rows.time.min()) * 1000)
    end = 1.04 * events.time.max() or 1.0
    # From the top in the order of first use; what is only ever held comes last.
    names = list(dict.fromkeys([*events.parameter[events.phase != "before"], *events.parameter]))
    height = 0.5 + 0.16 * min(len(names), MAX_LABELS)
    figure = Picture(figsize=(10, height + 2.8), layout="constrained")
    timeline, total = figure.subplots(2, 1, sharex=True, height_ratios=[height, 1.5])
    bars, lines = defaultdict(list), {name: y for y, name in enumerate(names)}
    for name, state, start, stop in _spans(events, end):
        bars[state].append((lines[name], stop - start, 0.8, start))
    for state, found in bars.items():
        y, width, thickness, left = zip(*found, strict=True)
        timeline.barh(y, width, thickness, left, fc=_STATES[state][1], hatch=_STATES[state][2], ec="white", lw=0)
    shown = range(0, len(names), math.ceil(len(names) / MAX_LABELS))
    timeline.set_yticks(shown, [plain(unwrapped(names[y])[-50:]) for y in shown], fontsize=7)
    timeline.set(ylim=(len(names) - 0.5, -0.5), xlim=(0, end))
    for phase, rows in itertools.groupby(events[events.phase != "before"].itertuples(), lambda row: row.phase):
        times = [row.time for row in rows]
        for axes in (timeline, total):
            axes.axvline(times[0], color="#999999", lw=0.6, zorder=0)
        if times[-1] - times[0] > 0.05 * end or phase == "step":
            timeline.annotate(phase, (times[0], 1.005), xycoords=("data", "axes fraction"), fontsize=8)
    gathered = _gathered_bytes(events)
    scale, unit = byte_unit(gathered.max())
    total.fill_between([*events.time, end], [*gathered / scale, gathered.iloc[-1] / scale], step="post", fc="#56B4E9")
    total.set(xlabel="time (ms)", ylabel=f"gathered ({unit})", ylim=(0, None))
    for axes in (timeline, total):
        axes.spines[["top", "right"]].set_visible(False)
    moved = events[events.event.isin(["fetch", "prefetch"]) & (events.phase != "before")]
    title = f"Rank {rank} gathers {format_bytes(moved.bytes.sum())}, and holds {format_bytes(gathered.max())} at most"
    open_ended = (events.groupby("parameter").event.last() == "prefetch").sum()
    if failed:
        title += f". When it fails, nobody has waited for {open_ended} of its prefetches"
    figure.suptitle(title, x=0.01, ha="left", fontsize=11)
    handles = [Patch(fc=colour, hatch=hatch, ec="white", label=name) for name, colour, hatch in _STATES.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure
