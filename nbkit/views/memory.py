"""Parameters, gradients and optimizer state, by rank and device."""

import textwrap

import pandas as pd
from matplotlib.figure import Figure

from .figure import Picture, panels, plain
from .style import KINDS, byte_unit, format_bytes


def by_device(table: pd.DataFrame) -> pd.DataFrame:
    """Bytes by (rank, device). Gradients count where the optimizer is, which is where DeepSpeed keeps their shards."""
    optimizer = table.optimizer_device.fillna(table.param_device)
    homes = {"param_bytes": table.param_device, "grad_bytes": optimizer, "optimizer_bytes": optimizer}
    sums = {
        column: table[column].groupby([table.global_rank, home.rename("device")]).sum()
        for column, home in homes.items()
    }
    return pd.DataFrame(sums).fillna(0).astype("int64").sort_index()


def _finding(setups: list[tuple[str, pd.DataFrame]]) -> str:
    """Of accelerators, where every setup has them, since it is their memory that runs out."""
    what, totals = "rank", [held.sum(axis=1) for _, held in setups]
    on_accelerators = [total.drop(["cpu", "nvme"], level="device", errors="ignore") for total in totals]
    if all(map(len, on_accelerators)):
        what, totals = "accelerator", on_accelerators
    fullest = [total.groupby("global_rank").sum().max() for total in totals]
    least, most = format_bytes(min(fullest)), format_bytes(max(fullest))
    if least == most:
        return f"The fullest {what} holds {most}"
    return f"The fullest {what} drops from {most} to {least} with {setups[fullest.index(min(fullest))][0]}"


def memory(*tables: pd.DataFrame) -> Figure:
    """Parameters, gradients and optimizer state by rank and device, with several setups side by side.

    >>> nbkit.plot.memory(*(ranks.switch(stage=stage).partitions() for stage in range(4)))
    """
    setups = [(label, by_device(rows.reset_index(drop=True))) for label, rows in panels(*tables)]
    widths = [max(2.0, 0.72 * len(held)) for _, held in setups]
    figure = Picture(figsize=(width := max(6.0, 0.8 + sum(widths)), 3.8), layout="constrained")
    tallest = max(held.sum(axis=1).max() for _, held in setups)
    scale, unit = byte_unit(tallest)
    all_axes = figure.subplots(1, len(setups), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, share, (label, held) in zip(all_axes, widths, setups, strict=True):
        bottom = 0
        for column, (name, colour, hatch) in KINDS.items():
            heights = held[column].to_numpy() / scale
            bars = axes.bar(range(len(held)), heights, 0.7, bottom, label=name, fc=colour, ec="white", hatch=hatch)
            bottom = bottom + heights
        axes.bar_label(bars, [format_bytes(total) for total in held.sum(axis=1)], fontsize=8, padding=2)
        axes.set_xticks(range(len(held)), [f"rank {rank}\n{device}" for rank, device in held.index], fontsize=8)
        axes.set_title(textwrap.fill(plain(label), int(11 * share * width / (0.8 + sum(widths)))), fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set(ylabel=f"held now ({unit})", ylim=(0, 1.12 * max(tallest, 1) / scale))
    figure.suptitle(textwrap.fill(plain(_finding(setups)), int(11 * width)), x=0.01, ha="left", fontsize=11)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure
