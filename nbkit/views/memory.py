"""Draw the bytes of parameters, gradients and optimizer state, by rank and device."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import pandas as pd
from matplotlib.axes import Axes
from pydantic import ByteSize, Field

from ..config.validate import validated
from ..errors import SetupError, byte_unit, format_bytes
from .figure import Picture, Tables, completed, panels, plain
from .style import KINDS, PLAN_NOTE

MAX_BARS = 16
_HOST_DEVICES = ["cpu", "nvme"]


@dataclass
class _Panel:
    title: str
    rows: pd.DataFrame
    held: pd.DataFrame  # bytes by (rank, device)

    @property
    def is_plan(self) -> bool:
        return bool((self.rows.source == "plan").all())

    @property
    def has_accelerator(self) -> bool:
        return self.is_plan or not self.held.index.isin(_HOST_DEVICES, level="device").all()

    def loads(self, accelerator_only: bool) -> pd.Series:
        """Return the bytes on each rank, or on each rank's accelerator."""
        totals = self.held.sum(axis=1)
        if accelerator_only:
            totals = totals.mask(totals.index.isin(_HOST_DEVICES, level="device"), 0)
        return totals.groupby("global_rank").sum()

    def peak(self, accelerator_only: bool) -> tuple[int, int]:
        """Return the least and the most that the fullest rank may need.

        Stage 1 holds whole gradients before the step that its plan describes. The two figures differ only for a plan
        that was saved without its stage, which may be 1 or 2.
        """
        load = self.loads(accelerator_only).max()
        trainable = self.rows[self.rows.trainable]
        if not self.is_plan or trainable.empty:
            return load, load
        at_stage_1 = load + trainable.groupby("global_rank").param_bytes.sum().max()
        stage = trainable.stage.iloc[0]
        if pd.isna(stage):
            return load, at_stage_1
        return (at_stage_1, at_stage_1) if stage == 1 else (load, load)


def by_device(table: pd.DataFrame) -> pd.DataFrame:
    """Return the bytes of each kind, by (rank, device)."""
    table = completed(table).reset_index(drop=True)
    homes = {"param_bytes": "param_device", "grad_bytes": "grad_device", "optimizer_bytes": "optimizer_device"}
    sums = {}
    for column, home in homes.items():
        devices = table[home].astype(object).where(table[home].notna(), table.param_device).rename("device")
        sums[column] = table[column].groupby([table.global_rank, devices]).sum()
    return pd.DataFrame(sums).fillna(0).astype("int64").sort_index()


def _together(models: Tables, found: list[_Panel]) -> _Panel:
    """Return a panel with the sum of these models."""
    sizes = {panel.rows.global_rank.nunique() for panel in found}
    if len(found) != len(models) or len(sizes) > 1:
        raise SetupError("Models that share the ranks need one setup each, and the same number of ranks.")
    rows = pd.concat([panel.rows for panel in found], ignore_index=True)
    return _Panel(f"{' and '.join(map(str, models))} together", rows, by_device(rows))


def _what_fits(found: list[_Panel], accelerator_only: bool, capacity: int) -> str:
    peaks = [panel.peak(accelerator_only) for panel in found]
    fitting = []
    for panel, (least, most) in zip(found, peaks, strict=True):
        if most <= capacity:
            fitting.append(panel.title)
        elif least <= capacity:
            fitting.append(f"{panel.title} (only if it is not stage 1, which this table does not record)")
    if fitting:
        return "; ".join(fitting)
    least, most = min(peaks)
    return f"nothing; it takes {'at least ' if least < most else ''}{format_bytes(least)}"


def _finding(found: list[_Panel], accelerator_only: bool, capacity: int | None) -> str:
    what = "accelerator" if accelerator_only else "rank"
    if capacity:
        verdict = _what_fits(found, accelerator_only, capacity)
        return f"What fits in {format_bytes(capacity)} on the fullest {what}, before activations: {verdict}"
    fullest = sorted((panel.loads(accelerator_only).max(), panel.title) for panel in found)
    least, most = format_bytes(fullest[0][0]), format_bytes(fullest[-1][0])
    if least == most:
        return f"The fullest {what} holds {most}"
    return f"The fullest {what} holds {least} with {fullest[0][1]}, against {most} at worst"


def _draw(axes: Axes, held: pd.DataFrame, scale: int, capacity: int | None) -> None:
    bottom = 0
    for column, (name, colour, hatch) in KINDS.items():
        heights = held[column].to_numpy() / scale
        bars = axes.bar(range(len(held)), heights, 0.7, bottom, label=name, fc=colour, ec="white", hatch=hatch)
        bottom = bottom + heights
    totals = [format_bytes(total) for total in held.sum(axis=1)]
    axes.bar_label(bars, totals, fontsize=8, padding=3, bbox={"fc": "white", "ec": "none", "pad": 0.8})
    if capacity:
        axes.axhline(capacity / scale, color="black", ls="--", lw=1, label=f"capacity, {format_bytes(capacity)}")
    axes.set_xticks(range(len(held)), [f"rank {rank}\n{device}" for rank, device in held.index], fontsize=8)
    axes.set_xlim(-0.7, len(held) - 0.3)
    axes.spines[["top", "right"]].set_visible(False)


def memory(*tables: Tables, capacity: float | str | None = None) -> Picture:
    """Draw parameters, gradients and optimizer state by rank and device, with several setups side by side.

    `capacity` is one device's memory, in bytes or as `"80 GiB"`. Plans, and many ranks, show their fullest rank.
    A dict of tables, by name, stands for models that share the ranks: each has a panel, and their sum has to fit.

    >>> nbkit.plot.memory(*(ranks.switch(stage=stage).partitions() for stage in range(4)), capacity="2 MiB")
    """
    room = validated("capacity", capacity, Annotated[ByteSize, Field(ge=1024)] | None)
    found = [_Panel(title, rows, by_device(rows)) for title, rows in panels(*tables)]
    judged = found
    if any(isinstance(given, Mapping) and len(given) > 1 for given in tables):
        if len(tables) > 1:
            raise SetupError("Pass one dict with all the models that share the ranks, and no table beside it.")
        judged = [_together(tables[0], found)]
        found = found + judged
    planned = [panel.is_plan for panel in found]
    accelerator_only = any(panel.has_accelerator for panel in found)  # since it is that memory that runs out
    shown = [panel.held for panel in found]
    if sum(len(held) for held in shown) > MAX_BARS or all(planned):
        shown = [panel.held.loc[[panel.loads(accelerator_only).idxmax()]] for panel in found]

    widths = [max(1.7, 0.72 * len(held)) for held in shown]
    width = max(6.4, 0.8 + sum(widths))
    figure = Picture(figsize=(width, 4.0), layout="constrained")
    tallest = max(room or 0, *(held.sum(axis=1).max() for held in shown))
    scale, unit = byte_unit(tallest)
    all_axes = figure.subplots(1, len(found), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, own_width, panel, held in zip(all_axes, widths, found, shown, strict=True):
        _draw(axes, held, scale, room)
        characters = int(11 * own_width * width / (0.8 + sum(widths)))
        axes.set_title(textwrap.fill(plain(panel.title), characters), fontsize=9)

    if all(planned):
        quantity = "planned"
    elif any(planned):
        quantity = "planned or held now"
    else:
        quantity = "held now"
    all_axes[0].set(ylabel=f"{quantity} ({unit})", ylim=(0, 1.12 * max(tallest, 1) / scale))
    finding = _finding(judged, accelerator_only, room)
    if judged is not found and not room:
        finding += f" of {judged[0].title}"
    figure.suptitle(textwrap.fill(plain(finding), int(11 * width)), x=0.01, ha="left", fontsize=11)
    note = textwrap.fill(PLAN_NOTE, int(16 * width)) if any(planned) else None
    handles = all_axes[0].get_legend_handles_labels()
    figure.legend(
        *handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9, title=note, title_fontsize=8
    )
    return figure
