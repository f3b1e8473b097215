"""Draw which rank owns which slice of which parameter."""

import math
import re
import textwrap
from collections import defaultdict
from typing import Any

import pandas as pd
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import PercentFormatter

from ..errors import name_ranks
from .figure import Picture, Tables, panels, plain, unwrapped
from .style import rank_colour

MAX_LINES = 60
WHOLE = "#DDDDDD"
_PLATE = {"fc": "white", "ec": "none", "pad": 0.8}
Segment = tuple[float, float, tuple[int, ...]]  # from, to (as fractions of a line), and the ranks that own it


def fold(name: str) -> str:
    """Return `layers.*.mlp.up_proj.weight` for that weight in any layer, without PEFT's wrappers."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", unwrapped(name))


def _segments(rows: list[Any]) -> list[Segment]:
    """Return one parameter's segments. TP slices lie side by side, and ranks with the same range are one segment."""
    sizes = {row.tp_rank: math.prod(row.tp_shape) for row in rows if not pd.isna(row.tp_dim)}
    owners = defaultdict(list)
    for row in rows:
        if row.shard_numel:
            start = row.shard_start
            if sizes:  # a slice whose rows are not in the table is taken to be as large as this one
                start += sum(sizes.get(earlier, sizes[row.tp_rank]) for earlier in range(row.tp_rank))
            owners[start / row.numel, (start + row.shard_numel) / row.numel].append(row.global_rank)
    return [(start, end, tuple(ranks)) for (start, end), ranks in sorted(owners.items())]


def _end_to_end(layers: list[list[Segment]]) -> list[Segment]:
    """Put several layers on one line, and merge neighbouring segments of the same ranks."""
    line: list[Segment] = []
    for i, segments in enumerate(layers):
        for start, end, ranks in segments:
            start, end = (i + start) / len(layers), (i + end) / len(layers)
            if line and line[-1][2] == ranks and math.isclose(line[-1][1], start):
                start = line.pop()[0]
            line.append((start, end, ranks))
    return line


def lines(table: pd.DataFrame) -> dict[tuple[str, tuple], tuple[list[Segment], str, int]]:
    """Return (segments, note, number of elements) for each folded parameter of one setup."""
    folded: dict[tuple[str, tuple], dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for row in table.itertuples():
        folded[fold(row.parameter), row.full_shape][row.parameter].append(row)
    result = {}
    for (name, shape), parameters in folded.items():
        layers = [_segments(rows) for rows in parameters.values()]
        first = next(iter(parameters.values()))[0]
        alike = all(layer == layers[0] for layer in layers)
        notes = ["×".join(map(str, shape)) or "scalar"]
        if len(layers) > 1:
            notes.append(f"{len(layers)} layers {'alike' if alike else 'end to end'}")
        if not pd.isna(first.tp_dim):
            notes.append(f"TP dim {first.tp_dim}")
        frozen = sum(not rows[0].trainable for rows in parameters.values())
        if frozen:
            notes.append("frozen" if frozen == len(layers) else f"{frozen} frozen")
        if first.aliases:
            notes.append("tied")
        segments = layers[0] if alike else _end_to_end(layers)
        result[name, shape] = segments, ", ".join(notes), first.numel * len(layers)
    return result


def _draw(axes: Any, y: int, segments: list[Segment], world_size: int) -> None:
    for start, end, ranks in segments:
        everyone = len(ranks) == world_size > 1
        colours = [WHOLE] if everyone else [rank_colour(rank) for rank in ranks]
        for lane, colour in enumerate(colours):
            height = 0.8 / len(colours)
            axes.add_artist(Rectangle((start, y - 0.4 + lane * height), end - start, height, fc=colour, lw=0))
        axes.add_artist(Rectangle((start, y - 0.4), end - start, 0.8, fill=False, ec="white", lw=0.8))
        label = "whole on every rank" if everyone else ", ".join(map(str, ranks))
        if end - start > 0.022 * len(label):
            ink = "white" if colours == [rank_colour(0)] else "black"
            _label(axes, (start + end) / 2, y, label, color=ink, bbox=_PLATE if len(colours) > 1 else None)


def _label(axes: Any, x: float, y: int, text: str, **style: Any) -> None:
    axes.text(x, y, text, ha="center", va="center", fontsize=8, in_layout=False, **style)


def _oddities(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the parameters in each state that a failure leaves behind."""
    found = {"in flight": table[table.status == "INFLIGHT"], "empty": table[table.numel == 0]}
    return {state: rows.drop_duplicates("parameter") for state, rows in found.items() if len(rows)}


def _finding(table: pd.DataFrame) -> str:
    if odd := _oddities(table):
        counts = (f"{len(r)} parameter{'s are' if len(r) > 1 else ' is'} {state}" for state, r in odd.items())
        return "; ".join(counts)
    owned = table.groupby("global_rank").shard_numel.sum()
    fraction = owned.max() / max(table.drop_duplicates("parameter").numel.sum(), 1)
    # At stages 1 and 2 a rank stores every weight, and its range is only what it updates.
    below_stage_3 = (table.engine == "deepspeed").all() and not table.stage.isin([3]).any()
    verb = "updates" if table.sharded.all() and below_stage_3 else "owns"
    who = "each rank" if owned.min() > 0.99 * owned.max() else name_ranks([owned.idxmax()])
    return f"{who} {verb} {fraction:.0%} of the elements"


def partitions(table: Tables) -> Picture:
    """Draw which rank owns which slice of which parameter. Repeated layers fold into one line.

    The setups of a concatenated table stand side by side. So do the models in a dict of tables, such as
    `{"policy": ranks.partitions(), "reference": ranks.partitions("ref_model")}`.

    >>> nbkit.plot.partitions(ranks.partitions())
    """
    setups = [(label, rows, lines(rows)) for label, rows in panels(table)]
    sizes = {key: line[2] for _, _, found in setups for key, line in found.items()}
    largest = set(sorted(sizes, key=lambda key: -sizes[key])[:MAX_LINES])
    keys = [key for key in sizes if key in largest]
    figure = Picture(figsize=(3.6 + 6.2 * len(setups), 1.6 + 0.24 * len(keys)), layout="constrained")
    for axes, (label, rows, found) in zip(figure.subplots(1, len(setups), squeeze=False)[0], setups, strict=True):
        world_size = max(rows.global_rank.max() + 1, rows.global_rank.nunique())
        for y, key in enumerate(keys):
            if key in found:
                _draw(axes, y, found[key][0], world_size)
                axes.text(1.01, y, found[key][1], va="center", fontsize=8, color="#555555")
        for state, odd in _oddities(rows).items():
            for key in {(fold(row.parameter), row.full_shape) for row in odd.itertuples()} & largest:
                axes.add_artist(Rectangle((0, keys.index(key) - 0.4), 1, 0.8, fill=False, hatch="//", lw=1))
                _label(axes, 0.5, keys.index(key), f" {state} ", weight="bold", bbox=_PLATE)
        first = axes is figure.axes[0]
        axes.set_yticks(range(len(keys)), [plain(name[-60:]) if first else "" for name, _ in keys], fontsize=8)
        left_out = f" (the {len(keys)} largest of {len(sizes)} kinds)" if len(keys) < len(sizes) else ""
        axes.set(xlim=(0, 1), ylim=(len(keys) - 0.5, -0.5), xlabel=f"position in the flattened parameter{left_out}")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        title = textwrap.fill(plain(label), 70)
        axes.set_title(f"{title}\n{_finding(rows)}", loc="left", fontsize=10)
    ranks = sorted({rank for _, rows, _ in setups for rank in rows.global_rank.unique()})[:8]
    handles = [Patch(color=rank_colour(rank), label=f"rank {rank}") for rank in ranks]
    figure.legend(handles=handles, loc="outside lower center", ncols=8, frameon=False, fontsize=8)
    return figure
