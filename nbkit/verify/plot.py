"""Show what `verify` found, as a sentence and as a picture."""

import textwrap

import pandas as pd
from matplotlib.figure import Figure

from ..views.figure import Picture, plain, require
from ..views.partitions import fold
from ..views.style import RANK_COLOURS

FLOOR, CEILING = 1e-9, 1e2


def verdict(report: pd.DataFrame) -> str:
    """Return one sentence on whether the ranks agree with one process, and where they first differ."""
    wrong = report[~report.ok & (report.problem != "was not compared")]
    if report.ok.all():
        return f"All {len(report)} parameters agree with one unpartitioned process."
    first = wrong.iloc[0]
    if first.problem.startswith("the "):
        return f"No one parameter is at fault, but {first.problem}."
    return f"{len(wrong)} of {len(report)} parameters differ. The first, {first.parameter}, {first.problem}."


def verify(report: pd.DataFrame) -> Figure:
    """Draw how far each parameter's gradient and update are from one process's. Repeated layers are one line.

    >>> nbkit.plot.verify(ranks.verify())
    """
    require(report, ["parameter", "ok", "problem", "grad_error", "weight_error", "tolerance"], "ranks.verify()")
    lines = report.groupby(report.parameter.map(fold), sort=False)
    errors, tolerance = lines[["grad_error", "weight_error"]].max().clip(FLOOR, CEILING), report.tolerance.max()
    figure = Picture(figsize=(9.5, 1.7 + 0.22 * len(errors)), layout="constrained")
    axes = figure.subplots()
    axes.plot(errors.grad_error, range(len(errors)), "o", color=RANK_COLOURS[0], label="gradient")
    axes.plot(errors.weight_error, range(len(errors)), "x", color=RANK_COLOURS[1], label="update")
    axes.axvspan(tolerance, 3 * CEILING, color="#F3E3DC", zorder=0, label=f"over the tolerance, {tolerance:g}")
    for y, problem in enumerate(lines.problem.max()):
        axes.annotate(plain(problem), (1.01, y), xycoords=("axes fraction", "data"), va="center", fontsize=8)
    axes.set_yticks(range(len(errors)), [plain(name[-60:]) for name in errors.index], fontsize=8)
    axes.set(xscale="log", xlim=(FLOOR / 3, 3 * CEILING), ylim=(len(errors) - 0.5, -0.5))
    axes.set_xlabel("relative error, the largest over the steps (zero is drawn at $10^{-9}$)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(textwrap.fill(plain(verdict(report)), 110), x=0.01, ha="left", fontsize=10)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure
